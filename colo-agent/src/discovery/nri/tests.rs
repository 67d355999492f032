//! The plugin's conduct, against a scripted runtime. Bodies are spelt out by field number, so that
//! they check the definitions in `api` and do not share their mistakes.

use std::collections::VecDeque;

use tokio::{net::UnixListener, sync::mpsc, time::timeout};

use super::*;

/// A response with an empty status and no payload.
const PROCEED: &[u8] = &[0x0a, 0];

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    assert!(bytes.len() < 128, "the length must fit one byte");
    [&[number << 3 | 2, u8::try_from(bytes.len()).unwrap()], bytes].concat()
}

fn pod(name: &str) -> Vec<u8> {
    let entry = |number, key, value| field(number, [field(1, key), field(2, value)].concat());
    let names = [field(1, "id"), field(2, name), field(3, "uid"), field(4, "space")];
    [names.concat(), entry(5, "label", "l"), entry(6, "note", "n"), field(7, "runc")].concat()
}

fn request(method: &str, payload: &[u8]) -> Vec<u8> {
    [field(1, "nri.pkg.api.v1alpha1.Plugin"), field(2, method), field(3, payload)].concat()
}

struct Runtime {
    socket: UnixStream,
    decoder: Decoder,
    inbox: VecDeque<Message>,
}

impl Runtime {
    /// Takes a plugin's registration, and gives it this response.
    async fn accept(listener: &UnixListener, response: &[u8]) -> Self {
        let socket = listener.accept().await.unwrap().0;
        let mut runtime = Self { socket, decoder: Decoder::default(), inbox: VecDeque::new() };
        let asked = runtime.next().await;
        assert_eq!((asked.channel, asked.kind), (Channel::Runtime, Kind::Request));
        assert!(asked.body.ends_with(&field(3, [field(1, "colo"), field(2, "50")].concat())));
        runtime.send(Message { kind: Kind::Response, body: response.into(), ..asked }).await;
        runtime
    }

    async fn send(&mut self, message: Message) {
        self.socket.write_all(&message.encode().unwrap()).await.unwrap();
    }

    async fn next(&mut self) -> Message {
        while self.inbox.is_empty() {
            let mut bytes = Vec::new();
            assert_ne!(self.socket.read_buf(&mut bytes).await.unwrap(), 0, "the plugin hung up");
            self.inbox.extend(self.decoder.feed(&bytes).unwrap());
        }
        self.inbox.pop_front().unwrap()
    }

    async fn ask(&mut self, stream: u32, body: Vec<u8>) {
        self.send(Message { channel: Channel::Plugin, kind: Kind::Request, stream, body }).await;
    }

    async fn call(&mut self, method: &str, payload: &[u8]) -> Vec<u8> {
        self.ask(1, request(method, payload)).await;
        let answer = self.next().await;
        assert_eq!((answer.channel, answer.kind), (Channel::Plugin, Kind::Response));
        assert_eq!(answer.stream, 1);
        answer.body
    }
}

/// The pod `stuck` is never ready, and the container `main` has limits.
struct Scripted;

impl Agent for Scripted {
    fn announce(&self, _: &Sandbox) {}

    fn is_ready(&self, pod: &Sandbox) -> bool {
        pod.name != "stuck"
    }

    fn limits(&self, _: &Sandbox, container: &str) -> Amounts {
        if container == "main" { Amounts { cpu: 20, memory: 100 } } else { Amounts::default() }
    }
}

/// Fails a test that would otherwise hang.
async fn bounded(test: impl Future<Output = ()>) {
    timeout(Duration::from_secs(60), test).await.expect("the plugin never answered");
}

#[test]
fn old_and_new_runtimes_name_the_same_pod() {
    let start = |container: Option<&str>| Call::Start {
        pod: Sandbox {
            uid: "uid".into(),
            namespace: "space".into(),
            name: "job".into(),
            labels: [("label".into(), "l".into())].into(),
            annotations: [("note".into(), "n".into())].into(),
        },
        container: container.map(Into::into),
    };
    let parse = |method, payload: &[u8]| Call::parse(&request(method, payload));
    let change = |event| [vec![0x08, event], field(2, pod("job"))].concat();
    assert_eq!(parse("RunPodSandbox", &field(1, pod("job"))), start(None));
    assert_eq!(
        parse("CreateContainer", &[field(1, pod("job")), field(2, field(3, "main"))].concat()),
        start(Some("main"))
    );
    assert_eq!(parse("StateChange", &change(1)), start(None));
    assert_eq!(parse("StateChange", &change(2)), Call::Other);
}

#[tokio::test]
async fn any_number_of_holds_delay_the_next_pod_by_one_budget() {
    let mut holds = Holds::default();
    holds.until(|| true).await;
    assert_eq!(holds.budget_left(Instant::now()), HOLD_BUDGET);
    holds.until(|| false).await;
    let (ended, _) = holds.0[0];
    assert_eq!(holds.budget_left(ended), Duration::ZERO);
    assert_eq!(holds.budget_left(ended + HOLD_WINDOW), HOLD_BUDGET);
    holds.0.extend([(ended, POLL); 5]);
    assert_eq!(holds.budget_left(ended) + 5 * POLL, HOLD_BUDGET);
}

#[tokio::test]
async fn it_says_why_it_is_not_in_use_and_keeps_trying() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("nri.sock");
    let (sender, mut status) = mpsc::unbounded_channel();
    tokio::spawn(serve(path.clone(), Scripted, move |it| sender.send(it).unwrap()));
    bounded(async {
        assert!(status.recv().await.unwrap().unwrap_err().contains("is NRI enabled"));
        let listener = UnixListener::bind(&path).unwrap();
        let refusal = field(1, [vec![0x08, 2], field(2, "no room")].concat());
        let _refused = Runtime::accept(&listener, &refusal).await;
        assert!(status.recv().await.unwrap().unwrap_err().contains("no room"));

        for _ in 0..2 {
            let mut runtime = Runtime::accept(&listener, PROCEED).await;
            let events = runtime.call("Configure", &field(2, "containerd")).await;
            assert_eq!(events, [PROCEED, &field(2, [0x10, 0b1001])].concat());
            let part = [field(1, pod("old")), vec![0x18, 1]].concat();
            let more = runtime.call("Synchronize", &part).await;
            assert_eq!(more, [PROCEED, &field(2, [0x10, 1])].concat());
            assert!(status.is_empty(), "the runtime sends no events yet");
            assert_eq!(runtime.call("Synchronize", &field(1, pod("last"))).await, PROCEED);
            assert_eq!(status.recv().await.unwrap(), Ok(()));
            assert_eq!(runtime.call("Shutdown", &[]).await, PROCEED);
            assert!(status.recv().await.unwrap().unwrap_err().contains("shutting down"));
        }
    })
    .await;
}

#[tokio::test]
async fn a_container_gets_its_own_limits_and_always_starts() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("nri.sock");
    let listener = UnixListener::bind(&path).unwrap();
    tokio::spawn(serve(path, Scripted, |_| {}));
    let create = |name, container| [field(1, pod(name)), field(2, field(3, container))].concat();
    // 2,000 and 100,000 microseconds.
    let cpu = [field(2, [0x08, 0xd0, 0x0f]), field(3, [0x08, 0xa0, 0x8d, 0x06])].concat();
    let resources = [field(1, field(1, [0x08, 100])), field(2, cpu)].concat();
    let limited = [PROCEED, &field(2, field(1, field(6, field(2, resources))))].concat();
    bounded(async {
        let mut runtime = Runtime::accept(&listener, PROCEED).await;
        for name in ["job", "stuck"] {
            assert_eq!(runtime.call("CreateContainer", &create(name, "main")).await, limited);
            assert_eq!(runtime.call("CreateContainer", &create(name, "other")).await, PROCEED);
        }
        assert_eq!(runtime.call("CreateContainer", &[0xff]).await, PROCEED);
        assert_eq!(runtime.call("NotYetInvented", &[]).await, PROCEED);
    })
    .await;
}
