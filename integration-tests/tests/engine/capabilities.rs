//! A transport whose two ends differ in what they can do.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use integration_tests::data::{assert_pattern, bulk_worker, bytes};
use tensorlane::{
    DeviceId, Error, Region, Result, Tcp, Worker, async_trait, block_on,
    transport::{Direction, Exposure, Link, MemoryManager, Pairing, Transport},
};

/// TCP's frames, with a bulk path that claims this and does nothing.
#[derive(Clone, Copy)]
struct Claims {
    direction: Option<Direction>,
    exposes_ahead: bool,
    mixes_types: bool,
}

const USUAL: Claims =
    Claims { direction: Some(Direction::Push), exposes_ahead: false, mixes_types: true };

struct ClaimsLink(Arc<dyn Link>, Claims);

#[async_trait]
impl Transport for Claims {
    fn name(&self) -> &str {
        "claims"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        Ok(Arc::new(ClaimsLink(Tcp::default().connect(pairing).await?, *self)))
    }
}

impl Link for ClaimsLink {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.0.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.poll_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        self.1.direction.map(|_| Arc::new(self.1) as _)
    }
}

#[async_trait]
impl MemoryManager for Claims {
    fn direction(&self) -> Direction {
        self.direction.unwrap()
    }

    fn exposes_ahead(&self) -> bool {
        self.exposes_ahead
    }

    fn mixes_types(&self) -> bool {
        self.mixes_types
    }

    async fn expose(&self, _: Region) -> Result<Box<dyn Exposure>> {
        Err(Error::invalid("it only makes claims"))
    }
}

fn pair(theirs: Claims, transports: &[&str]) -> [Worker; 2] {
    let [a, b] = [("a", USUAL), ("b", theirs)].map(|(name, claims)| {
        bulk_worker(name)
            .transport(Arc::new(claims))
            .transports(transports.to_vec())
            .start()
            .unwrap()
    });
    a.add_peer("b", b.address()).unwrap();
    [a, b]
}

#[test]
fn a_transport_whose_ends_differ_loses_the_route_on_both_sides_and_says_how() {
    let route = |from: &Worker, to| block_on(from.route(to, &DeviceId::CPU, &DeviceId::CPU));
    assert_eq!(route(&pair(USUAL, &["claims", "tcp"])[0], "b").unwrap().transport, "claims");
    for (theirs, [here, there]) in [
        (
            Claims { direction: Some(Direction::Pull), ..USUAL },
            ["the direction Push", "the direction Pull"],
        ),
        (Claims { direction: None, ..USUAL }, ["the direction Push", "no bulk path"]),
        (
            Claims { exposes_ahead: true, ..USUAL },
            ["exposes_ahead = false", "exposes_ahead = true"],
        ),
        (Claims { mixes_types: false, ..USUAL }, ["mixes_types = true", "mixes_types = false"]),
    ] {
        let reason = |here, there| format!("this one has {here}, and the peer's has {there}");
        let [a, b] = pair(theirs, &["claims", "tcp"]);
        for (route, reason) in
            [(route(&a, "b"), reason(here, there)), (route(&b, "a"), reason(there, here))]
        {
            let route = route.unwrap();
            let (_, why) = route.rejected.iter().find(|(name, _)| name == "claims").unwrap();
            assert!(route.transport == "tcp" && why.message().ends_with(&reason), "{route:?}");
        }
        let delivery = a.send("b", "k", bytes(1 << 20, 1)).unwrap();
        assert_pattern(b.recv("a", "k").wait().unwrap().into_tensor().unwrap(), 1 << 20, 1);
        delivery.wait().unwrap();

        let error = route(&pair(theirs, &["claims"])[0], "b").unwrap_err();
        assert!(error.message().contains(&reason(here, there)), "{error}");
    }
}
