//! A status as one JSON object.

use serde_json::{Map, Value, json};
use tensorlane::Error;
use transport_core::monitor::{Hint, Kind, PeerStatus, RouteStatus, Waiting};

use super::{
    rates::{Rates, Sample},
    text,
};

pub(super) fn status(sample: &Sample) -> Value {
    let status = sample.status();
    let (publications, waiting): (Vec<_>, Vec<_>) =
        status.waiting.iter().partition(|it| it.kind == Kind::Published);
    let count = |is_published: bool| {
        let counts = status.counts.iter().filter(|it| (it.0 == Kind::Published) == is_published);
        counts.fold(0usize, |all, (_, count)| all.saturating_add(*count))
    };
    let counts = status.counts.iter().map(|(kind, count)| (text::word(kind), json!(count)));
    json!({
        "name": status.name,
        "address": status.address,
        "incarnation": format!("{:016x}", status.incarnation),
        "pid": status.process,
        "uptime_seconds": status.uptime.as_secs_f64(),
        "closing": status.is_closing,
        "totals": status.totals,
        "rates": rates(sample.rates()),
        "interval_seconds": sample.interval().as_secs_f64(),
        "peers": Vec::from_iter(status.peers.iter().map(|it| peer(sample, it))),
        "waiting": Vec::from_iter(waiting.iter().copied().map(row)),
        "publications": Vec::from_iter(publications.iter().copied().map(row)),
        "counts": Map::from_iter(counts),
        "left_out": {
            "peers": status.peers_left_out,
            "waiting": count(false).saturating_sub(waiting.len()),
            "publications": count(true).saturating_sub(publications.len()),
        },
        "hints": Vec::from_iter(status.hints.iter().map(hint)),
        "hints_cut_short": status.hints_cut_short,
    })
}

pub(super) fn unreachable(address: &str, error: &Error) -> Value {
    json!({"address": address, "error": error.message()})
}

fn rates(Rates { sent, sent_bytes, received, received_bytes, errors }: Rates) -> Value {
    json!({
        "sent_per_second": sent,
        "sent_bytes_per_second": sent_bytes,
        "received_per_second": received,
        "received_bytes_per_second": received_bytes,
        "errors_per_second": errors,
    })
}

fn peer(sample: &Sample, peer: &PeerStatus) -> Value {
    json!({
        "name": peer.name,
        "state": peer.state,
        "address": peer.address,
        "transport": text::transport(peer),
        "error": peer.error,
        "silent_seconds": peer.silence.map(|it| it.as_secs_f64()),
        "pending": peer.pending,
        "totals": peer.counters,
        "rates": sample.rates_of(peer).map(rates),
        "routes": Vec::from_iter(peer.routes.iter().map(route)),
    })
}

fn route(route: &RouteStatus) -> Value {
    let rejected = route.rejected.iter().map(|(name, why)| (name.clone(), json!(why)));
    json!({
        "device_type": route.device_type,
        "transport": route.transport,
        "detail": route.detail,
        "staged": route.staging_reason.is_some(),
        "staging_reason": route.staging_reason,
        "rejected": Map::from_iter(rejected),
    })
}

fn row(row: &Waiting) -> Value {
    let mut object = json!({
        "kind": row.kind,
        "state": row.stage,
        "peer": row.peer,
        "name": row.name,
        "step": row.step,
        "devices": Some(&row.devices).filter(|it| !it.is_empty()),
        "nbytes": row.nbytes,
        "age_seconds": row.age.as_secs_f64(),
        "seconds_left": row.time_left.map(|it| it.as_secs_f64()),
    });
    if row.kind == Kind::Published {
        object["readers_left"] = json!(row.readers_left);
    }
    object
}

fn hint(hint: &Hint) -> Value {
    json!({
        "message": text::hint(hint).join(" "),
        "differences": hint.differences,
        "wanted": row(&hint.wanted),
        "found": row(&hint.found),
    })
}
