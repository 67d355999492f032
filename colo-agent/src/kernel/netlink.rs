//! Blocking requests over route netlink. Each is answered before `send` returns, so there is
//! nothing for an async runtime to wait on.

use std::io::{self, ErrorKind};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
    NlasIterator,
};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE};

const HEADER: usize = 16;
/// The kernel puts at most 32 KiB in one datagram of a dump, unless one message is larger.
const BUFFER: usize = 256 << 10;
const DUMP_TRIES: usize = 5;

/// Which parts of a dump's messages to decode.
///
/// A newer kernel may send an attribute that the decoder chokes on. Dropping those that we do not
/// use keeps one odd device from hiding all the others.
pub(crate) struct Wanted {
    /// The size of the struct that comes before the attributes.
    pub fixed: usize,
    pub attributes: &'static [u16],
}

/// Sends a change and waits for its acknowledgement.
pub(crate) fn request(message: Message, flags: u16) -> io::Result<()> {
    exchange(message, NLM_F_ACK | flags, |_| Ok(()))
}

/// Lists objects, keeping what `pick` makes of each. A list that changed while read is read again.
pub(crate) fn dump<T>(
    message: &Message,
    wanted: &Wanted,
    mut pick: impl FnMut(Message) -> Option<T>,
) -> io::Result<Vec<T>> {
    for _ in 0..DUMP_TRIES {
        let mut picked = Vec::new();
        let outcome = exchange(message.clone(), NLM_F_DUMP, |bytes| {
            if let NetlinkPayload::InnerMessage(inner) = decode(&trim(bytes, wanted))?.payload {
                picked.extend(pick(inner));
            }
            Ok(())
        });
        match outcome {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome.map(|()| picked),
        }
    }
    Err(io::Error::other("the list kept changing while it was read"))
}

/// Asks for one object.
pub(crate) fn get(message: Message) -> io::Result<Option<Message>> {
    let mut answer = None;
    exchange(message, NLM_F_ACK, |bytes| {
        if let NetlinkPayload::InnerMessage(inner) = decode(bytes)?.payload {
            answer = Some(inner);
        }
        Ok(())
    })?;
    Ok(answer)
}

/// The attributes of each object of a kind that the decoder does not know. `fixed` is as in
/// [`Wanted`].
pub(crate) fn dump_raw(kind: u16, fixed: usize) -> io::Result<Vec<Vec<u8>>> {
    let length = u32::try_from(HEADER + fixed).map_err(io::Error::other)?.to_ne_bytes();
    let flags = (NLM_F_REQUEST | NLM_F_DUMP).to_ne_bytes();
    let mut request = [&length[..], &kind.to_ne_bytes(), &flags].concat();
    request.resize(HEADER + fixed, 0);
    let mut all = Vec::new();
    send(request, |bytes| {
        all.push(bytes.get(HEADER + fixed..).unwrap_or_default().to_vec());
        Ok(())
    })?;
    Ok(all)
}

fn exchange(
    message: Message,
    flags: u16,
    each: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut buffer = vec![0; message.buffer_len()];
    message.serialize(&mut buffer);
    send(buffer, each)
}

fn send(mut buffer: Vec<u8>, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let socket = Socket::new(NETLINK_ROUTE)?;
    socket.connect(&SocketAddr::new(0, 0))?;
    socket.send(&buffer, 0)?;

    buffer.reserve(BUFFER);
    loop {
        buffer.clear();
        socket.recv(&mut buffer, 0)?;
        for (kind, flags, bytes) in messages(&buffer) {
            if flags & NLM_F_DUMP_INTR != 0 {
                return Err(ErrorKind::Interrupted.into());
            }
            if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&kind.into()) {
                each(bytes)?;
                continue;
            }
            let code = bytes[HEADER..].first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
            return if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(()) };
        }
    }
}

/// Splits a datagram into its messages: the type, flags and bytes of each, header included.
pub(crate) fn messages(mut datagram: &[u8]) -> impl Iterator<Item = (u16, u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, e, f, g, h] = datagram.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let bytes = datagram.get(..length).filter(|_| length >= HEADER)?;
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([e, f]), u16::from_ne_bytes([g, h]), bytes))
    })
}

fn trim(bytes: &[u8], wanted: &Wanted) -> Vec<u8> {
    let (head, attributes) = bytes.split_at((HEADER + wanted.fixed).min(bytes.len()));
    let mut kept = head.to_vec();
    for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
        if wanted.attributes.contains(&attribute.kind()) {
            let length = usize::from(attribute.length());
            kept.extend(&attribute.into_inner()[..length]);
            kept.resize(kept.len().next_multiple_of(4), 0);
        }
    }
    let length = u32::try_from(kept.len()).unwrap_or(u32::MAX);
    kept[..4].copy_from_slice(&length.to_ne_bytes());
    kept
}

fn decode(bytes: &[u8]) -> io::Result<NetlinkMessage<Message>> {
    NetlinkMessage::deserialize(bytes).map_err(|error| io::Error::other(error.to_string()))
}
