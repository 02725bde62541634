//! Which cases each tier of `scripts/test` runs. Users of the kit get every case.

use libtest_mimic::Trial;

use crate::{Backend, cases};

/// How much a run of the repository's own tests covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// `scripts/test --quick`
    Quick,
    /// `scripts/test`, and plain `cargo test`
    Default,
    /// `scripts/test --long`
    Long,
}

impl Tier {
    /// The one that `TENSORLANE_TEST_TIER` names.
    pub fn current() -> Self {
        match std::env::var("TENSORLANE_TEST_TIER").as_deref() {
            Ok("quick") => Self::Quick,
            Ok("default") | Err(_) => Self::Default,
            Ok("long") => Self::Long,
            Ok(other) => panic!("TENSORLANE_TEST_TIER is {other:?}, not quick, default or long"),
        }
    }

    /// `trial`, or an ignored one in its place if the current tier is shorter than this one.
    pub fn require(self, trial: Trial) -> Trial {
        if Self::current() < self { left_out(trial.name()) } else { trial }
    }
}

/// Stands for a test that this tier does not run, so that it is counted as ignored.
pub(crate) fn left_out(name: &str) -> Trial {
    let fail = || Err("set TENSORLANE_TEST_TIER=long to run it".into());
    Trial::test(format!("{name} (not in this tier)"), fail).with_ignored_flag(true)
}

/// What a case depends on, and so which backends need to repeat it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// How bytes move and stop moving, which differs between the variants of one transport
    DataPath,
    /// The rest of what a transport can get wrong. A new case is in this group
    Transport,
    /// The engine alone
    Engine,
    /// Many repetitions of what other cases do once
    Stress,
    /// Gigabytes of memory
    Huge,
}

const DATA_PATH: &[&str] = &[
    "every_dtype_arrives_bit_for_bit",
    "sizes_around_every_threshold_arrive",
    "bundles_keep_their_order_nesting_and_metadata",
    "pages_go_from_one_list_to_another_and_touch_nothing_else",
    "device_memory_is_staged_only_where_the_route_says_so",
    "device_pools_are_sent_and_filled_as_they_are_mapped_now",
    "receives_on_a_key_complete_in_the_order_posted",
    "many_transfers_at_once_do_not_cross",
    "a_cancel_in_mid_transfer_ends_all_writes_and_consumes_nothing",
    "a_source_overwritten_after_a_cancel_never_reaches_a_stopped_receiver",
    "a_sender_killed_in_mid_transfer_delivers_nothing_partial",
    "a_receiver_killed_in_mid_transfer_fails_the_delivery",
    "memory_is_let_go_once_its_transfers_are_over",
];

const ENGINE: &[&str] = &[
    "scalars_empty_tensors_and_dead_values_keep_their_form",
    "with_checksums_bundles_and_views_arrive",
    "a_wrong_out_is_refused_unwritten_and_the_value_stays",
    "device_memory_is_copied_within_a_worker",
    "device_errors_leave_the_worker_usable",
    "versions_are_awaited_found_as_latest_and_withdrawn",
    "a_receive_from_any_peer_takes_the_oldest_and_names_its_sender",
    "a_delivery_succeeds_only_once_a_receive_has_taken_it",
    "an_abort_reaches_the_peers_operations_and_no_other_step",
    "a_key_skips_no_value_that_died_with_its_sender",
    "a_stopped_sender_holds_up_no_receive_from_any_peer",
    "a_peer_that_is_only_slow_is_not_lost",
    "a_worker_with_another_secret_gets_nothing",
    "a_value_past_a_limit_is_refused_and_the_link_carries_on",
];

const STRESS: &[&str] = &[
    "cancels_that_race_with_arrival_lose_and_repeat_nothing",
    "unclaimed_values_past_the_credit_block_no_other_key",
];

const HUGE: &[&str] = &["a_tensor_over_4_gib_arrives"];

const LISTED: [(Group, &[&str]); 4] = [
    (Group::DataPath, DATA_PATH),
    (Group::Engine, ENGINE),
    (Group::Stress, STRESS),
    (Group::Huge, HUGE),
];

impl Backend {
    /// Runs only the cases of `groups`, and reports the others as not run.
    #[doc(hidden)]
    pub fn groups(self, groups: &[Group]) -> Self {
        for name in LISTED.iter().flat_map(|(_, names)| *names) {
            assert!(cases::find(name).is_some(), "a group lists {name}, which is no case");
        }
        Self { groups: Some(groups.to_vec()), ..self }
    }

    /// Runs these groups in the two shorter tiers, and every case in the long one.
    #[doc(hidden)]
    pub fn by_tier(self, quick: &[Group], default: &[Group]) -> Self {
        match Tier::current() {
            Tier::Quick => self.groups(quick),
            Tier::Default => self.groups(default),
            Tier::Long => self,
        }
    }

    pub(crate) fn selects(&self, case: &str) -> bool {
        let listed = LISTED.iter().find(|(_, names)| names.contains(&case));
        let group = listed.map_or(Group::Transport, |(group, _)| *group);
        self.groups.as_ref().is_none_or(|groups| groups.contains(&group))
    }
}
