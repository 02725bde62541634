//! Settings: from the builder, else from our variables, else from NCCL's, else chosen here.

use std::ops::RangeInclusive;

use transport_core::{Error, Result, transport::Direction};

use crate::nccl::{GidWish, PortFilter, Variables};

/// A numeric setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Number {
    Port,
    GidIndex,
    Mtu,
    PkeyIndex,
    QueueDepth,
    Timeout,
    RetryCount,
    ServiceLevel,
    TrafficClass,
}

/// For each: its builder method, its variables, and its range. TensorFlow reads the first spelling
/// and documents the second.
const NUMBERS: [(Number, &str, &[&str], RangeInclusive<u32>); 9] = [
    (Number::Port, "port", &["RDMA_DEVICE_PORT"], 1..=255),
    (Number::GidIndex, "gid_index", &["RDMA_GID_INDEX"], 0..=255),
    (Number::Mtu, "mtu", &["RDMA_MTU", "RDMA_QP_MTU"], 256..=4096),
    (Number::PkeyIndex, "pkey_index", &["RDMA_PKEY", "RDMA_QP_PKEY_INDEX"], 0..=65535),
    (Number::QueueDepth, "queue_depth", &["RDMA_QUEUE_DEPTH", "RDMA_QP_QUEUE_DEPTH"], 4..=65535),
    (Number::Timeout, "timeout", &["RDMA_TIMEOUT", "RDMA_QP_TIMEOUT"], 0..=31),
    (Number::RetryCount, "retry_count", &["RDMA_RETRY_CNT", "RDMA_QP_RETRY_COUNT"], 0..=7),
    (Number::ServiceLevel, "service_level", &["RDMA_SL", "RDMA_QP_SL"], 0..=15),
    (Number::TrafficClass, "traffic_class", &["RDMA_TRAFFIC_CLASS"], 0..=255),
];

/// NCCL's names for some of them.
const NCCL_NUMBERS: [(Number, &str); 6] = [
    (Number::GidIndex, "NCCL_IB_GID_INDEX"),
    (Number::PkeyIndex, "NCCL_IB_PKEY"),
    (Number::Timeout, "NCCL_IB_TIMEOUT"),
    (Number::RetryCount, "NCCL_IB_RETRY_CNT"),
    (Number::ServiceLevel, "NCCL_IB_SL"),
    (Number::TrafficClass, "NCCL_IB_TC"),
];

/// When to send a packet again, and how often. A second outlasts a storm of pause frames, and eight
/// tries still find a dead rail within the default silence limit.
const CARD_RETRIES: [u32; 2] = [18, 7];
/// 67 ms: Soft-RoCE drops packets under any load, and with 7 it tries for ever.
const SOFTWARE_RETRIES: [u32; 2] = [14, 6];

const MODE: &str = "TENSORLANE_RDMA_MODE";

/// A value that the user gave, and the name that they gave it under.
#[derive(Clone, Debug)]
pub(crate) struct Given<T> {
    pub(crate) value: T,
    name: String,
}

impl<T> Given<T> {
    pub(crate) fn new(name: &str, value: T) -> Self {
        Self { value, name: name.to_owned() }
    }

    pub(crate) fn with<U>(self, value: U) -> Given<U> {
        Given { value, name: self.name }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn by_method(method: &str, value: T) -> Option<Self> {
        Some(Self { value, name: format!("`Rdma::{method}`") })
    }

    pub(crate) fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{} is wrong: {why}", self.name))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub(crate) devices: Option<Given<Vec<String>>>,
    pub(crate) mode: Option<Direction>,
    pub(crate) cache_bytes: Option<usize>,
    /// Never together with `devices`.
    pub(crate) filter: Option<Given<PortFilter>>,
    pub(crate) gid_wishes: Vec<GidWish>,
    numbers: [Option<Given<u32>>; NUMBERS.len()],
    /// Where `numbers` has a gap.
    nccl_numbers: [Option<Given<u32>>; NUMBERS.len()],
}

impl Options {
    pub(crate) fn set(&mut self, number: Number, value: u32) {
        self.numbers[number as usize] = Given::by_method(NUMBERS[number as usize].1, value);
    }

    pub(crate) fn given(&self, number: Number) -> Option<&Given<u32>> {
        self.numbers[number as usize].as_ref().or(self.nccl_numbers[number as usize].as_ref())
    }

    pub(crate) fn get(&self, number: Number) -> u32 {
        let default = if number == Number::QueueDepth { 256 } else { 0 };
        self.given(number).map_or(default, |given| given.value)
    }

    /// The timeout and the retry count.
    ///
    /// NCCL's can only lower them. Clusters raise those because a timeout ends NCCL's job. Here it
    /// moves a transfer to another rail, and a longer one would only leave that hanging.
    pub(crate) fn retries(&self, is_software: bool) -> [u8; 2] {
        let [timeout, count] = if is_software { SOFTWARE_RETRIES } else { CARD_RETRIES };
        [(Number::Timeout, timeout), (Number::RetryCount, count)].map(|(number, default)| {
            let [ours, nccls] = [&self.numbers, &self.nccl_numbers]
                .map(|all| all[number as usize].as_ref().map(|given| given.value));
            // A timeout of zero is infinite.
            let nccls = nccls.filter(|&it| it < default && (it, number) != (0, Number::Timeout));
            ours.or(nccls).unwrap_or(default) as u8
        })
    }

    /// Fills the gaps that [`completed`](Self::completed) has left. What is not needed is not read,
    /// so a setting of ours also overrides one of NCCL's that is wrong.
    pub(crate) fn with_nccl(mut self, variables: &Variables) -> Result<Self> {
        for (number, name) in NCCL_NUMBERS {
            let (index, range) = (number as usize, &NUMBERS[number as usize].3);
            if self.numbers[index].is_some() {
                continue;
            }
            let Some(given) = variables.number(name)? else { continue };
            let is_capped = matches!(number, Number::Timeout | Number::RetryCount);
            if !is_capped && !range.contains(&given.value) {
                return Err(given.refuse(outside(&given.value.to_string(), range)));
            }
            self.nccl_numbers[index] = Some(given);
        }
        if self.devices.is_none() {
            self.filter = variables.port_filter()?;
        }
        if self.given(Number::GidIndex).is_none() {
            self.gid_wishes = variables.gid_wishes()?;
        }
        Ok(self)
    }

    /// Fills the gaps from `variable`, and checks all that needs no device.
    pub(crate) fn completed(mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let read = |name: &str| {
            let value =
                variable(name).map(|it| it.trim().to_owned()).filter(|it| !it.is_empty())?;
            Some(Given { value, name: name.to_owned() })
        };
        for (number, _, spellings, range) in NUMBERS {
            let slot = &mut self.numbers[number as usize];
            let spellings = if slot.is_some() { &[] } else { spellings };
            for text in spellings.iter().filter_map(|name| read(name)) {
                let value = match text.value.strip_prefix("0x") {
                    Some(digits) => u32::from_str_radix(digits, 16),
                    None => text.value.parse(),
                };
                let value = value.map_err(|_| text.refuse(outside(&text.value, &range)))?;
                if let Some(other) = slot.as_ref().filter(|other| other.value != value) {
                    return Err(text.refuse(format_args!("{} says {}", other.name, other.value)));
                }
                *slot = Some(Given { value, name: text.name });
            }
            let Some(given @ Given { value, .. }) = &*slot else { continue };
            if number == Number::Mtu && !(range.contains(value) && value.is_power_of_two()) {
                return Err(
                    given.refuse(format_args!("{value} is not 256, 512, 1024, 2048 or 4096"))
                );
            }
            if !range.contains(value) {
                return Err(given.refuse(outside(&value.to_string(), &range)));
            }
        }
        self.devices = self.devices.or_else(|| {
            let Given { value, name } = read("RDMA_DEVICE")?;
            let names = value.split(',').map(str::trim).filter(|it| !it.is_empty());
            Some(Given { value: names.map(str::to_owned).collect(), name })
        });
        if let Some(devices) = self.devices.as_ref().filter(|it| it.value.is_empty()) {
            return Err(devices.refuse("it names no device"));
        }
        if let (None, Some(mode)) = (self.mode, read(MODE)) {
            self.mode = Some(match &*mode.value.to_lowercase() {
                "pull" => Direction::Pull,
                "push" => Direction::Push,
                other => return Err(mode.refuse(format_args!("{other:?} is not pull or push"))),
            });
        }
        Ok(self)
    }
}

fn outside(text: &str, range: &RangeInclusive<u32>) -> String {
    format!("{text:?} is not a number from {} to {}", range.start(), range.end())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nccl::tests::set;

    fn read(options: Options, variables: &[(&str, &str)]) -> Result<Options> {
        options.completed(|name| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned()))
    }

    #[test]
    fn every_variable_is_read_under_each_spelling_and_named_when_it_is_wrong() {
        for (number, _, spellings, range) in NUMBERS {
            for &name in spellings {
                let good = read(Options::default(), &[(name, &format!(" {} ", range.end()))]);
                assert_eq!(good.unwrap().get(number), *range.end(), "{name}");
                for bad in ["x", "-1", "1.5", "99999999999", &(range.end() + 1).to_string()] {
                    let error = read(Options::default(), &[(name, bad)]).unwrap_err();
                    assert!(error.message().starts_with(name), "{error}");
                }
            }
        }
        for (name, bad) in [("RDMA_QP_MTU", "1500"), ("RDMA_DEVICE", ","), (MODE, "shove")] {
            let error = read(Options::default(), &[(name, bad)]).unwrap_err();
            assert!(error.message().starts_with(name), "{error}");
        }
    }

    #[test]
    fn two_spellings_must_agree_and_an_empty_one_is_unset() {
        let both = |a, b| read(Options::default(), &[("RDMA_SL", a), ("RDMA_QP_SL", b)]);
        assert_eq!(both("3", "0x3").unwrap().get(Number::ServiceLevel), 3);
        assert_eq!(both("", "2").unwrap().get(Number::ServiceLevel), 2);
        assert_eq!(both("1", "2").unwrap_err().message(), "RDMA_QP_SL is wrong: RDMA_SL says 1");
    }

    #[test]
    fn the_builder_comes_before_the_environment() {
        let mut options = Options { mode: Some(Direction::Push), ..Options::default() };
        options.set(Number::Timeout, 9);
        let variables = [("RDMA_TIMEOUT", "junk"), (MODE, "pull"), ("RDMA_DEVICE", "a, b:2,")];
        let mut options = read(options, &variables).unwrap();
        assert_eq!((options.get(Number::Timeout), options.mode), (9, Some(Direction::Push)));
        assert_eq!(options.devices.as_ref().unwrap().value, ["a", "b:2"]);
        options.set(Number::RetryCount, 8);
        assert!(read(options, &[]).unwrap_err().message().starts_with("`Rdma::retry_count`"));
    }

    fn with_nccl(variables: &[(&str, &str)]) -> Result<Options> {
        read(Options::default(), variables)?.with_nccl(&set(variables))
    }

    #[test]
    fn nccls_variables_fill_the_gaps_that_ours_leave() {
        for (number, name) in NCCL_NUMBERS {
            let value =
                |variables: &[_]| with_nccl(variables).unwrap().given(number).map(|it| it.value);
            let ours = (NUMBERS[number as usize].2[0], "2");
            assert_eq!(value(&[(name, "3")]), Some(3), "{name}");
            assert_eq!(value(&[(name, "-1")]), None, "{name}");
            assert_eq!(value(&[(name, "junk"), ours]), Some(2), "{name}");
            assert!(with_nccl(&[(name, "junk")]).unwrap_err().message().starts_with(name));
        }
        let both = with_nccl(&[("NCCL_IB_HCA", "a:b"), ("RDMA_DEVICE", "c")]).unwrap();
        assert!(both.filter.is_none());
        for (name, bad) in [
            ("NCCL_IB_SL", "16"),
            ("NCCL_IB_TC", "256"),
            ("NCCL_IB_GID_INDEX", "3,5"),
            ("NCCL_IB_HCA", "mlx5_0:first"),
            ("NCCL_IB_ADDR_FAMILY", "ipv4"),
            ("NCCL_IB_ADDR_RANGE", "10.0.0.0"),
            ("NCCL_IB_ADDR_RANGE", "10.0.0.0/33"),
            ("NCCL_IB_ROCE_VERSION_NUM", "3"),
        ] {
            let error = with_nccl(&[(name, bad)]).unwrap_err();
            assert!(error.message().starts_with(name), "{error}");
        }
    }

    #[test]
    fn a_card_waits_a_second_for_an_answer_and_nccls_settings_cannot_make_that_longer() {
        let retries =
            |variables: &[_]| [false, true].map(|it| with_nccl(variables).unwrap().retries(it));
        let nccl = |timeout, count| [("NCCL_IB_TIMEOUT", timeout), ("NCCL_IB_RETRY_CNT", count)];
        for variables in [nccl("", ""), nccl("22", "13"), nccl("0", "7"), nccl("3600", "-1")] {
            assert_eq!(retries(&variables), [[18, 7], [14, 6]], "{variables:?}");
        }
        assert_eq!(retries(&nccl("16", "0")), [[16, 0], [14, 0]]);
        assert_eq!(retries(&[("RDMA_TIMEOUT", "22"), ("RDMA_RETRY_CNT", "7")]), [[22, 7]; 2]);
    }
}
