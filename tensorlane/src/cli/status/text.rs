//! A status as lines of text. The screen escapes what they hold.

use std::{fmt::Debug, time::Duration};

use indicatif::{HumanBytes, HumanCount};
use serde_json::json;
use tensorlane::Error;
use transport_core::monitor::{
    Difference, Hint, Kind, PeerState, PeerStatus, RouteStatus, Stage, Status, Waiting,
};

use super::rates::Sample;

/// `--json` lists more of each.
const MAX_HINTS: usize = 10;
const MAX_PEERS: usize = 50;
const MAX_OF_A_KIND: usize = 25;
const MAX_NAME_CHARS: usize = 200;
/// Longer than any pause between heartbeats.
const NOTABLE_SILENCE: Duration = Duration::from_millis(2500);

/// With `is_verbose`, it also says why each other transport lost.
pub(super) fn status(sample: &Sample, is_verbose: bool) -> Vec<String> {
    let status = sample.status();
    // What explains a stuck worker comes first, since a terminal may not have room for all.
    let sections = [
        summary(sample),
        hints(status),
        waiting(status),
        publications(status),
        peers(sample),
        routes(status, is_verbose),
    ];
    Vec::from_iter(sections.into_iter().filter(|it| !it.is_empty())).join(&String::new())
}

pub(super) fn unreachable(address: &str, error: &Error) -> String {
    format!("no answer from {address}: {}", error.message())
}

/// The name of a kind or a state, as JSON has it.
pub(super) fn word(of: &impl Debug) -> String {
    format!("{of:?}").to_lowercase()
}

/// The one that carries a peer's frames.
pub(super) fn transport(peer: &PeerStatus) -> Option<&str> {
    let local = (peer.state == PeerState::Local).then_some("local");
    peer.routes.first().map(|route| route.transport.as_str()).or(local)
}

fn summary(sample: &Sample) -> Vec<String> {
    let (Status { name, address, process, uptime, totals, .. }, rates) =
        (sample.status(), sample.rates());
    let closing = if sample.status().is_closing { ", closing" } else { "" };
    let row = |what: &str, (count, bytes), (count_rate, byte_rate): (f64, f64)| {
        let (count, bytes) = (HumanCount(count).to_string(), HumanBytes(bytes).to_string());
        [what.to_owned(), count, bytes, format!("{count_rate:.1}/s"), throughput(byte_rate)]
    };
    let mut lines =
        vec![format!("{name} at {address}, pid {process}, up {}{closing}", age(*uptime))];
    lines.extend(table(
        ["", "VALUES", "BYTES", "RATE", "THROUGHPUT"],
        [
            row("sent", (totals.sent, totals.sent_bytes), (rates.sent, rates.sent_bytes)),
            row(
                "received",
                (totals.received, totals.received_bytes),
                (rates.received, rates.received_bytes),
            ),
        ],
    ));
    if totals.errors > 0 || totals.staged_bytes > 0 {
        let (errors, staged) = (HumanCount(totals.errors), HumanBytes(totals.staged_bytes));
        lines.push(format!("errors: {errors} ({:.1}/s), staged: {staged}", rates.errors));
    }
    lines
}

fn hints(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    for [wanted, found, difference] in status.hints.iter().take(MAX_HINTS).map(hint) {
        lines.extend([
            format!("hint: {wanted}"),
            format!("      {found}"),
            format!("      {difference}"),
        ]);
    }
    lines.extend(more(status.hints.len().saturating_sub(MAX_HINTS), "hints"));
    if status.hints_cut_short {
        lines.push("too much is waiting to compare it all, so only the oldest was".into());
    }
    lines
}

/// One sentence, in three parts.
pub(super) fn hint(Hint { wanted, found, differences }: &Hint) -> [String; 3] {
    let is_fetch = wanted.kind == Kind::Requested;
    let step = if is_fetch { "version" } else { "step" };
    let key = |row: &Waiting| match row.step {
        Some(number) if number > 0 || differences.contains(&Difference::Step) => {
            format!("{} in {step} {number}", quoted(row))
        }
        _ => quoted(row),
    };
    let differences = differences.iter().map(|difference| match difference {
        Difference::Case => "the name's case",
        Difference::WhiteSpace => "the name's white space",
        Difference::Spelling => "the name's spelling",
        Difference::Step => step,
        Difference::Peer => "peer",
        Difference::Devices => "devices, frame or iteration",
    });
    let difference = format!("they differ in {}", Vec::from_iter(differences).join(" and "));
    let [from, by] = [wanted, found].map(|it| it.peer.as_deref().unwrap_or("any peer"));
    let (wanted, found) = (key(wanted), key(found));
    let [wanted, found] = match is_fetch {
        true => [format!("{from} waits to fetch {wanted},"), format!("but {found} is published:")],
        false => [
            format!("a receive waits for {wanted} from {from},"),
            format!("but {by} has sent {found}:"),
        ],
    };
    [wanted, found, difference]
}

/// The oldest few of the kinds that `chosen` picks, and a line for each kind that has more.
fn listed(status: &Status, chosen: impl Fn(Kind) -> bool) -> (Vec<&Waiting>, Vec<String>) {
    let mut left =
        Vec::from_iter(status.counts.iter().filter(|it| chosen(it.0)).map(|&it| (it, 0)));
    let rows = status.waiting.iter().filter(|row| {
        let of_kind = left.iter_mut().find(|((kind, _), _)| *kind == row.kind);
        of_kind.filter(|(_, shown)| *shown < MAX_OF_A_KIND).map(|(_, shown)| *shown += 1).is_some()
    });
    let rows = rows.collect();
    let line = |((kind, count), shown): ((Kind, usize), usize)| {
        more(count.saturating_sub(shown), &format!("of the kind {}, all newer", word(&kind)))
    };
    (rows, left.into_iter().filter_map(line).collect())
}

fn waiting(status: &Status) -> Vec<String> {
    let (rows, left_out) = listed(status, |kind| kind != Kind::Published);
    if rows.is_empty() {
        return vec!["nothing is waiting".into()];
    }
    let rows = rows.into_iter().map(|row| {
        let any_step = if row.kind == Kind::Inbox { "any" } else { "latest" };
        [
            word(&row.kind),
            age(row.age),
            word(&row.stage),
            row.peer.clone().unwrap_or("(any)".into()),
            row.step.map_or(any_step.into(), |step| step.to_string()),
            size(row),
            quoted(row),
        ]
    });
    [table(["WAITING", "AGE", "STATE", "PEER", "STEP", "SIZE", "NAME"], rows), left_out].concat()
}

fn publications(status: &Status) -> Vec<String> {
    let (rows, left_out) = listed(status, |kind| kind == Kind::Published);
    let rows = rows.into_iter().map(|row| {
        let state = match row.stage {
            Stage::Moving => "being read",
            Stage::Ending => "withdrawn",
            _ => "published",
        };
        [
            state.to_owned(),
            age(row.age),
            or_dash(row.step),
            size(row),
            or_dash(row.readers_left),
            or_dash(row.time_left.map(age)),
            quoted(row),
        ]
    });
    let header = ["PUBLICATION", "AGE", "VERSION", "SIZE", "READERS LEFT", "TIME LEFT", "NAME"];
    [table(header, rows), left_out].concat()
}

fn peers(sample: &Sample) -> Vec<String> {
    let status = sample.status();
    if status.peers.is_empty() {
        return vec!["no peers".into()];
    }
    let shown = || status.peers.iter().take(MAX_PEERS);
    let rows = shown().map(|peer| {
        let traffic = |total, rate: Option<f64>| match rate.filter(|rate| *rate > 0.0) {
            Some(rate) => format!("{}, {}", HumanBytes(total), throughput(rate)),
            None => HumanBytes(total).to_string(),
        };
        let rates = sample.rates_of(peer);
        [
            peer.name.clone(),
            word(&peer.state),
            or_dash(peer.address.as_ref()),
            or_dash(transport(peer)),
            traffic(peer.counters.sent_bytes, rates.map(|it| it.sent_bytes)),
            traffic(peer.counters.received_bytes, rates.map(|it| it.received_bytes)),
            peer.pending.to_string(),
            peer.counters.errors.to_string(),
        ]
    });
    let header = ["PEER", "STATE", "ADDRESS", "ROUTE", "SENT", "RECEIVED", "PENDING", "ERRORS"];
    let mut lines = table(header, rows);
    let hidden = status.peers.len().saturating_sub(MAX_PEERS);
    lines.extend(more(status.peers_left_out.saturating_add(hidden), "peers"));
    for PeerStatus { name, silence, error, .. } in shown() {
        let silence = silence.filter(|it| *it >= NOTABLE_SILENCE);
        lines.extend(silence.map(|it| format!("{name}: silent for {}", age(it))));
        lines.extend(error.iter().map(|error| format!("{name}: {error}")));
    }
    lines
}

/// Peers with the same route share its lines.
fn routes(status: &Status, is_verbose: bool) -> Vec<String> {
    let mut groups = Vec::<(Vec<String>, Vec<&str>)>::new();
    for peer in status.peers.iter().take(MAX_PEERS) {
        let lines = Vec::from_iter(peer.routes.iter().flat_map(|it| route(it, is_verbose)));
        match groups.iter_mut().find(|(known, _)| *known == lines) {
            Some((_, peers)) => peers.push(&peer.name),
            None if lines.is_empty() => {}
            None => groups.push((lines, vec![&peer.name])),
        }
    }
    let titled =
        |(lines, peers): (_, Vec<_>)| [vec![format!("route to {}", peers.join(", "))], lines];
    groups.into_iter().flat_map(titled).flatten().collect()
}

fn route(route: &RouteStatus, is_verbose: bool) -> Vec<String> {
    let RouteStatus { device_type, transport, detail, staging_reason, rejected } = route;
    let mut lines = vec![format!("  {device_type}: {transport} ({detail})")];
    lines.extend(staging_reason.iter().map(|why| format!("    staged: {why}")));
    let rejected = rejected.iter().filter(|_| is_verbose);
    lines.extend(rejected.map(|(name, why)| format!("    not {name}: {why}")));
    lines
}

/// Nothing, if there are no rows. Only the last column may hold text of any width.
fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = Vec::from_iter([header.map(str::to_owned)].into_iter().chain(rows));
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.len()));
        String::from_iter(padded).trim_end().to_owned()
    };
    rows.iter().filter(|_| rows.len() > 1).map(line).collect()
}

fn more(count: usize, what: &str) -> Option<String> {
    (count > 0).then(|| format!("... and {count} more {what}"))
}

/// In quotes, so that white space shows and a name cannot pass for the text around it.
fn quoted(Waiting { name, devices, .. }: &Waiting) -> String {
    let name = match name.char_indices().nth(MAX_NAME_CHARS) {
        Some((cut, _)) => format!("{}...", json!(name[..cut])),
        None => json!(name).to_string(),
    };
    if devices.is_empty() { name } else { format!("{name} [{devices}]") }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |it| it.to_string())
}

fn size(row: &Waiting) -> String {
    or_dash(row.nbytes.map(|it| HumanBytes(it as u64)))
}

fn throughput(bytes_per_second: f64) -> String {
    format!("{}/s", HumanBytes(bytes_per_second.round() as u64))
}

fn age(time: Duration) -> String {
    match time.as_secs() {
        0..60 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
