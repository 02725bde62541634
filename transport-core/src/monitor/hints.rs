//! Finding keys that nearly match.
//!
//! A few *anchors* of one kind are indexed, and any number of the opposite kind are looked up there.
//! Two names that are one typo apart are equal once at most one character is dropped from each, so
//! the index has each name with each character dropped, and a look-up takes time by its name's length.

use hashbrown::{HashMap, HashSet};

use super::{Difference, Hint, Kind, Stage, Waiting};

/// The characters that one search may handle: enough for 2^20 names of a usual length.
const BUDGET: usize = 1 << 25;
/// Longer names are compared only for case, white space and separators.
const MAX_TYPO_CHARS: usize = 256;
/// Libraries number their own keys, and wait on many that look alike.
const LIBRARY_PREFIX: &str = "tensorlane.";

/// The lowest is the likeliest: whether it takes a typo, how much differs, and the steps between.
type Rank = (bool, usize, u64);

pub struct Matcher<'a> {
    anchors: Vec<Anchor<'a>>,
    index: HashMap<u64, Vec<usize>>,
    spent: usize,
    offered: usize,
}

struct Anchor<'a> {
    row: &'a Waiting,
    folded: Vec<char>,
    /// The number of the last row that it was compared with.
    compared: usize,
    best: Option<(Rank, Waiting)>,
}

fn may_match(row: &Waiting) -> bool {
    match row.stage {
        Stage::Connecting | Stage::Waiting => true,
        Stage::Moving => row.kind == Kind::Published,
        Stage::Ending => false,
    }
}

impl Waiting {
    fn key(&self) -> (Kind, Option<&str>, &str, &str, Option<u64>) {
        (self.kind, self.peer.as_deref(), &self.name, &self.devices, self.step)
    }
}

/// The name in lower case, with no white space and one kind of separator.
fn fold(name: &str) -> Vec<char> {
    let kept = name.chars().filter(|it| !it.is_whitespace()).flat_map(char::to_lowercase);
    kept.map(|it| if matches!(it, '_' | '-' | '/' | ':') { '.' } else { it }).collect()
}

/// The polynomial hash of `name`, and that of it without each of its characters.
fn hashes(name: &[char]) -> impl Iterator<Item = u64> {
    const BASE: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = |chars: &[char]| {
        chars.iter().rfold(0u64, |hash, &it| hash.wrapping_mul(BASE).wrapping_add(it.into()))
    };
    let typos = if name.len() <= MAX_TYPO_CHARS { name } else { &[] };
    let first = typos.split_first().map(|(_, rest)| hash(rest));
    // Dropping the next character in place of this one changes a single term.
    let others = typos.windows(2).scan((first.unwrap_or(0), 1u64), |(hash, power), pair| {
        let change = u64::from(pair[0]).wrapping_sub(pair[1].into());
        (*hash, *power) =
            (hash.wrapping_add(change.wrapping_mul(*power)), power.wrapping_mul(BASE));
        Some(*hash)
    });
    [hash(name)].into_iter().chain(first).chain(others)
}

/// Whether one character is missing, wrong or swapped with the next, in names long enough to tell.
fn is_typo(a: &[char], b: &[char]) -> bool {
    let (len, start) = (a.len().max(b.len()), a.iter().zip(b).take_while(|(a, b)| a == b).count());
    let (a, b) = (&a[start..], &b[start..]);
    let end = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
    match (&a[..a.len() - end], &b[..b.len() - end]) {
        ([], [_]) | ([_], []) => len >= 3,
        ([a, b], [c, d]) => len >= 3 && (a, b) == (d, c),
        ([_], [_]) => len >= 4,
        _ => false,
    }
}

/// What differs beside the name. No step or no peer stands for any.
fn other_differences(a: &Waiting, b: &Waiting) -> impl Iterator<Item = Difference> {
    let differences = [
        (Difference::Step, a.step.zip(b.step).is_some_and(|(a, b)| a != b)),
        (Difference::Peer, a.peer.as_ref().zip(b.peer.as_ref()).is_some_and(|(a, b)| a != b)),
        (Difference::Devices, a.devices != b.devices),
    ];
    differences.into_iter().filter_map(|(difference, differs)| differs.then_some(difference))
}

fn name_difference(a: &str, b: &str) -> Option<Difference> {
    let bare = |name: &str| name.replace(char::is_whitespace, "");
    (a != b).then(|| match (a.to_lowercase() == b.to_lowercase(), bare(a) == bare(b)) {
        (true, _) => Difference::Case,
        (_, true) => Difference::WhiteSpace,
        _ => Difference::Spelling,
    })
}

impl Anchor<'_> {
    /// `None` unless they match, or nearly. A typo counts only if it is all that differs.
    fn rank(&self, row: &Waiting, folded: &[char]) -> Option<Rank> {
        let others = other_differences(self.row, row).count();
        if self.folded != folded {
            return (others == 0 && is_typo(&self.folded, folded)).then_some((true, 1, 0));
        }
        let count = others + usize::from(self.row.name != row.name);
        let steps = self.row.step.zip(row.step).map_or(0, |(a, b)| a.abs_diff(b));
        Some((false, count, steps))
    }
}

impl<'a> Matcher<'a> {
    pub fn new(anchors: impl IntoIterator<Item = &'a Waiting>) -> Self {
        let mut matcher = Self { anchors: Vec::new(), index: HashMap::new(), spent: 0, offered: 0 };
        let mut keys = HashSet::new();
        for row in anchors {
            if may_match(row) && !row.name.starts_with(LIBRARY_PREFIX) && keys.insert(row.key()) {
                let (folded, at) = (fold(&row.name), matcher.anchors.len());
                hashes(&folded).for_each(|hash| matcher.index.entry(hash).or_default().push(at));
                matcher.anchors.push(Anchor { row, folded, compared: 0, best: None });
            }
        }
        matcher
    }

    pub fn is_empty(&self) -> bool {
        self.anchors.is_empty()
    }

    pub fn is_exhausted(&self) -> bool {
        self.spent >= BUDGET
    }

    /// Compares a row of the opposite kind with the anchors that it may be near. Of two that are
    /// equally near, the first wins.
    pub fn offer(&mut self, row: &Waiting) {
        if !may_match(row) {
            return;
        }
        let folded = fold(&row.name);
        (self.spent, self.offered) = (self.spent + row.name.len(), self.offered + 1);
        for &at in hashes(&folded).filter_map(|hash| self.index.get(&hash)).flatten() {
            let anchor = &mut self.anchors[at];
            self.spent += 1;
            if std::mem::replace(&mut anchor.compared, self.offered) == self.offered {
                continue;
            }
            self.spent += folded.len();
            if let Some(rank) = anchor.rank(row, &folded)
                && anchor.best.as_ref().is_none_or(|(best, _)| rank < *best)
            {
                anchor.best = Some((rank, row.clone()));
            }
        }
    }

    /// The nearest row of each anchor that has one. If that matches, it has no differences.
    pub fn into_hints(self) -> Vec<Hint> {
        let hint = |Anchor { row, best, .. }: Anchor<'_>| {
            let (wanted, found) = match (row.kind, row.clone(), best?.1) {
                (Kind::Recv | Kind::Requested, wanted, found) | (_, found, wanted) => {
                    (wanted, found)
                }
            };
            let name = name_difference(&wanted.name, &found.name);
            let differences = name.into_iter().chain(other_differences(&wanted, &found)).collect();
            Some(Hint { wanted, found, differences })
        };
        self.anchors.into_iter().filter_map(hint).collect()
    }
}

/// Keeps the first hint for each receive or fetch. A receive and a value that match get none: they
/// only wait behind an earlier transfer on their key.
pub fn merge_hints(hints: &[Hint]) -> Vec<Hint> {
    let matches = hints.iter().filter(|it| it.differences.is_empty());
    let matched: HashSet<_> = matches.flat_map(|it| [it.wanted.key(), it.found.key()]).collect();
    let is_unmatched = |row: &Waiting| !matched.contains(&row.key());
    let open = hints.iter().filter(|it| is_unmatched(&it.wanted) && is_unmatched(&it.found));
    let mut keys = HashSet::new();
    open.filter(|hint| keys.insert(hint.wanted.key())).cloned().collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{Difference::*, *};

    fn row(kind: Kind, peer: &str, name: &str, step: u64) -> Waiting {
        Waiting {
            kind,
            stage: Stage::Waiting,
            peer: Some(peer.to_owned()).filter(|it| !it.is_empty()),
            name: name.to_owned(),
            devices: String::new(),
            step: Some(step),
            nbytes: None,
            age: Duration::ZERO,
            time_left: None,
            readers_left: None,
        }
    }

    fn hints(anchor: &Waiting, others: &[Waiting]) -> Vec<Hint> {
        let mut matcher = Matcher::new([anchor]);
        others.iter().for_each(|it| matcher.offer(it));
        merge_hints(&matcher.into_hints())
    }

    /// Whichever of the two is the anchor.
    fn differences(receive: Waiting, value: Waiting) -> Vec<Difference> {
        let [one, other] = [[&receive, &value], [&value, &receive]].map(|[anchor, other]| {
            let hint = hints(anchor, std::slice::from_ref(other)).pop();
            hint.inspect(|it| assert_eq!(it.wanted, receive)).map_or(vec![], |it| it.differences)
        });
        assert_eq!(one, other);
        one
    }

    fn by_name(a: &str, b: &str) -> Vec<Difference> {
        differences(row(Kind::Recv, "a", a, 0), row(Kind::Unclaimed, "a", b, 0))
    }

    #[test]
    fn a_typo_is_found_at_every_place_in_a_name() {
        let name = Vec::from_iter("wéights".chars());
        for at in 0..name.len() {
            let mut typos = [(); 4].map(|()| name.clone());
            typos[0].remove(at);
            typos[1].insert(at, 'x');
            typos[2][at] = 'x';
            typos[3].swap(at, at.checked_sub(1).unwrap_or(1));
            for typo in typos.map(String::from_iter) {
                assert_eq!(by_name("wéights", &typo), [Spelling], "{typo}");
            }
        }
    }

    #[test]
    fn case_white_space_and_separators_are_told_apart_even_in_long_names() {
        for stem in ["kv".to_owned(), "kv".repeat(1000)] {
            assert_eq!(by_name(&stem, &stem.to_uppercase()), [Case]);
            assert_eq!(by_name(&stem, &format!(" {stem}\n")), [WhiteSpace]);
            assert_eq!(by_name(&format!("{stem}/a/b"), &format!("{stem}_a-b")), [Spelling]);
        }
    }

    #[test]
    fn unrelated_names_equal_keys_and_libraries_keys_get_no_hint() {
        let pairs = [
            ("x", "y"),
            ("k", "kv"),
            ("key", "kex"),
            ("grad", "read"),
            ("input", "output"),
            ("request-17", "request-42"),
            ("same", "same"),
            ("tensorlane.weights/1", "tensorlane.weights/2"),
        ];
        pairs.into_iter().for_each(|(a, b)| assert_eq!(by_name(a, b), [], "{a} {b}"));
    }

    #[test]
    fn a_step_or_a_peer_may_differ_beside_the_case_but_not_beside_a_typo() {
        let of = |peer, name, step| {
            differences(row(Kind::Recv, peer, name, step), row(Kind::Unclaimed, "a", "logits", 1))
        };
        assert_eq!(of("b", "Logits", 2), [Case, Step, Peer]);
        assert_eq!(of("", "logits", 2), [Step]);
        assert_eq!([of("", "logits", 1), of("a", "logit", 2), of("b", "logit", 1)], [[]; 3]);
    }

    #[test]
    fn the_nearest_step_of_the_same_name_beats_a_typo() {
        let values = [("kv/1", 5), ("kv/2", 1), ("kv/2", 4), ("kv/2", 9)]
            .map(|(name, step)| row(Kind::Unclaimed, "a", name, step));
        assert_eq!(hints(&row(Kind::Recv, "a", "kv/2", 5), &values)[0].found, values[2]);
    }

    #[test]
    fn a_receive_and_a_value_that_match_get_no_hint_from_the_keys_beside_them() {
        let receives = ["kv/1", "kv/2", "kv/3", "mask"].map(|it| row(Kind::Recv, "a", it, 0));
        let values = ["kv/2", "kv/1", "kv/44", "Mask"].map(|it| row(Kind::Unclaimed, "a", it, 0));
        let both = [(&receives, &values), (&values, &receives)].map(|(anchors, others)| {
            let mut matcher = Matcher::new(anchors);
            others.iter().for_each(|it| matcher.offer(it));
            matcher.into_hints()
        });
        let hints = merge_hints(&both.concat());
        assert_eq!(Vec::from_iter(hints.iter().map(|it| &*it.wanted.name)), ["mask"]);
    }

    #[test]
    fn the_work_for_a_name_does_not_grow_with_the_anchors_that_are_not_near_it() {
        let receives =
            Vec::from_iter((0..1000).map(|it| row(Kind::Recv, "a", &format!("layer/{it}/k"), 0)));
        let mut matcher = Matcher::new(&receives);
        (0..1000)
            .for_each(|it| matcher.offer(&row(Kind::Unclaimed, "a", &format!("layer/{it}/up"), 0)));
        assert!(matcher.spent < 20 * 1000, "{}", matcher.spent);
    }

    #[test]
    fn a_search_in_which_all_are_near_each_other_runs_out() {
        let name = "n".repeat(4000);
        let receives = Vec::from_iter((0..256).map(|step| row(Kind::Recv, "a", &name, step)));
        let mut matcher = Matcher::new(&receives);
        (0..40).for_each(|step| matcher.offer(&row(Kind::Unclaimed, "a", &name, 1000 + step)));
        assert!(matcher.is_exhausted());
    }
}
