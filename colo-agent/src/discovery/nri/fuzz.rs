use colo_fuzz::check;

use super::{
    api::{self, Call},
    wire::{Channel, Decoder, Kind, Message},
};

#[test]
fn socket() {
    let field = |number: u8, bytes: &[u8]| {
        [&[number << 3 | 2, u8::try_from(bytes.len()).unwrap()], bytes].concat()
    };
    let label = field(5, &[field(1, b"key"), field(2, b"value")].concat());
    let pod = [field(2, b"job"), field(3, b"uid"), label].concat();
    let body = [field(2, b"RunPodSandbox"), field(3, &field(1, &pod)), vec![0x20, 0x7f]].concat();
    assert!(matches!(Call::parse(&body), Call::Start { .. }));
    let frame = |channel, kind, body| Message { channel, kind, stream: 1, body }.encode().unwrap();
    let frames = [
        frame(Channel::Runtime, Kind::Response, api::proceed()),
        frame(Channel::Plugin, Kind::Request, body),
    ];
    colo_fuzz::bytes(check!(), 2000, &[frames.concat()], |input| {
        let messages = Decoder::default().feed(input)?;
        let mut decoder = Decoder::default();
        let in_pieces: Vec<_> = input.chunks(7).flat_map(|it| decoder.feed(it).unwrap()).collect();
        assert_eq!(in_pieces, messages);
        messages.iter().for_each(|it| drop((Call::parse(&it.body), api::check_response(&it.body))));
        anyhow::Ok(())
    });
}
