//! NCCL's settings, which a cluster has often been given already: its variables, and under those
//! its configuration files.

use std::{collections::HashMap, env, fs, net::IpAddr, path::PathBuf};

use transport_core::{
    Result,
    transport::{is_privileged, trusted_variable},
};

use crate::{options::Given, verbs::Gid};

/// Every `NCCL_*` setting, each under a name that says where it was found.
#[derive(Default)]
pub(crate) struct Variables(HashMap<String, Given<String>>);

impl Variables {
    pub(crate) fn read() -> Self {
        let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
        let variables = env::vars_os().map(|(name, value)| (text(name), text(value)));
        let in_home = || Some(PathBuf::from(trusted_variable("HOME")?).join(".nccl.conf"));
        let users = trusted_variable("NCCL_CONF_FILE").map(PathBuf::from).or_else(in_home);
        Self::of(variables, users.into_iter().chain(["/etc/nccl.conf".into()]))
    }

    /// The first that sets a name wins, even if it sets it to nothing.
    pub(crate) fn of(
        variables: impl IntoIterator<Item = (String, String)>,
        files: impl IntoIterator<Item = PathBuf>,
    ) -> Self {
        let mut found = HashMap::new();
        let mut add = |name: &str, value: &str, source: &str| {
            if name.starts_with("NCCL_") && !found.contains_key(name) {
                // A file of these is often written as if for a shell, and so are container manifests.
                let mut marks = value.match_indices('#').map(|(at, _)| &value[..at]);
                let value = marks.find(|it| it.ends_with(char::is_whitespace)).unwrap_or(value);
                let value = value.trim().trim_matches(['"', '\'']).to_owned();
                found.insert(name.to_owned(), Given::new(&format!("{name}{source}"), value));
            }
        };
        variables.into_iter().for_each(|(name, value)| add(&name, &value, ""));
        for file in files {
            let (text, source) =
                (fs::read(&file).unwrap_or_default(), format!(" in {}", file.display()));
            let text = String::from_utf8_lossy(&text);
            text.lines()
                .filter_map(|it| it.split_once('='))
                .for_each(|(name, value)| add(name, value, &source));
        }
        Self(found)
    }

    fn text(&self, name: &str) -> Option<Given<String>> {
        self.0.get(name).filter(|it| !it.value.is_empty()).cloned()
    }

    /// A set-user-ID program opens no file that its caller names.
    pub(crate) fn path(&self, name: &str) -> Option<Given<String>> {
        self.text(name).filter(|_| !is_privileged())
    }

    /// Written as in C, so `0x6a` and `0152` are both 106. `None` for a negative one too, which has
    /// NCCL choose.
    pub(crate) fn number(&self, name: &str) -> Result<Option<Given<u32>>> {
        let Some(given) = self.text(name) else { return Ok(None) };
        let text = given.value.to_lowercase();
        let value = match (text.strip_prefix("0x"), text.starts_with('0')) {
            (Some(digits), _) => i64::from_str_radix(digits, 16),
            (None, is_octal) => i64::from_str_radix(&text, if is_octal { 8 } else { 10 }),
        };
        let value =
            value.map_err(|_| given.refuse(format_args!("{:?} is not a number", given.value)))?;
        Ok((value >= 0).then(|| given.with(value.try_into().unwrap_or(u32::MAX))))
    }

    /// The name under which RDMA has been turned off.
    pub(crate) fn disabled_by(&self) -> Option<String> {
        let given = self.number("NCCL_IB_DISABLE").ok()??;
        (given.value != 0).then(|| given.name().to_owned())
    }

    pub(crate) fn port_filter(&self) -> Result<Option<Given<PortFilter>>> {
        let Some(given) = self.text("NCCL_IB_HCA") else { return Ok(None) };
        let filter = PortFilter::parse(&given.value).map_err(|why| given.refuse(why))?;
        Ok(Some(given.with(filter)))
    }

    /// The strongest first.
    pub(crate) fn gid_wishes(&self) -> Result<Vec<GidWish>> {
        let mut wishes = Vec::new();
        if let Some(given) = self.text("NCCL_IB_ADDR_RANGE") {
            let wrong = || given.refuse(format_args!("{:?} is not ADDRESS/BITS", given.value));
            wishes.push(GidWish::range(&given.value).ok_or_else(wrong)?);
        }
        if let Some(given) = self.text("NCCL_IB_ADDR_FAMILY") {
            wishes.push(match &*given.value.to_uppercase() {
                "AF_INET" => GidWish::Ipv4(true),
                "AF_INET6" => GidWish::Ipv4(false),
                other => {
                    return Err(given.refuse(format_args!("{other:?} is not AF_INET or AF_INET6")));
                }
            });
        }
        if let Some(given) = self.number("NCCL_IB_ROCE_VERSION_NUM")? {
            wishes.push(match given.value {
                version @ (1 | 2) => GidWish::RoceV2(version == 2),
                other => return Err(given.refuse(format_args!("{other} is not 1 or 2"))),
            });
        }
        Ok(wishes)
    }
}

/// `NCCL_IB_HCA`, such as `mlx5`, `=mlx5_0:1,mlx5_1:1` or `^=mlx5_2`.
#[derive(Clone, Debug)]
pub(crate) struct PortFilter {
    excludes: bool,
    /// Otherwise a name stands for all that start with it, so `mlx5_1` for `mlx5_10` too.
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortFilter {
    fn parse(text: &str) -> Result<Self, String> {
        let list = text.trim_start_matches(['^', '=']);
        let marks = &text[..text.len() - list.len()];
        let mut entries = Vec::new();
        for entry in list.split(',') {
            // People repeat the marks on each entry. The fields after the port are NCCL's rail and plane.
            let mut fields = entry.trim().trim_start_matches(|it| marks.contains(it)).split(':');
            let Some(name) = fields.next().filter(|it| !it.is_empty()) else { continue };
            let port = fields.next().filter(|it| !it.is_empty() && *it != "-1");
            let port =
                port.map(|it| it.parse().map_err(|_| format!("{it:?} is not a port of {name}")));
            entries.push((name.to_owned(), port.transpose()?));
        }
        Ok(Self { excludes: marks.contains('^'), is_exact: marks.contains('='), entries })
    }

    pub(crate) fn allows(&self, device: &str, port: u8) -> bool {
        let matches = |(name, number): &(String, Option<u8>)| {
            let is_named = if self.is_exact { device == name } else { device.starts_with(name) };
            is_named && number.is_none_or(|it| it == port)
        };
        (self.entries.is_empty() || self.entries.iter().any(matches)) != self.excludes
    }
}

/// What a GID should be. A port that has no such GID keeps those that it has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GidWish {
    /// An address in a GID's form, and how many bits at its end may differ.
    Range(u128, u32),
    Ipv4(bool),
    RoceV2(bool),
}

impl GidWish {
    fn range(text: &str) -> Option<Self> {
        let (address, bits) = text.split_once('/')?;
        let (address, all) = match address.parse().ok()? {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), 32u32),
            IpAddr::V6(address) => (address, 128),
        };
        Some(Self::Range(address.to_bits(), all.checked_sub(bits.parse().ok()?)?))
    }

    pub(crate) fn is_met_by(self, gid: &Gid) -> bool {
        match self {
            Self::Range(address, free) => {
                (gid.address.to_bits() ^ address).unbounded_shr(free) == 0
            }
            Self::Ipv4(wanted) => gid.address.to_ipv4_mapped().is_some() == wanted,
            Self::RoceV2(wanted) => gid.is_roce_v2 == wanted,
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn set(variables: &[(&str, &str)]) -> Variables {
        Variables::of(variables.iter().map(|&(name, value)| (name.into(), value.into())), [])
    }

    #[test]
    fn a_list_of_cards_means_what_it_does_to_nccl() {
        let all = ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1", "mlx5_10:1", "mlx5_bond_0:1", "irdma0:1"];
        for (text, allowed) in [
            ("mlx5", "mlx5_0:1 mlx5_0:2 mlx5_1:1 mlx5_10:1 mlx5_bond_0:1"),
            ("mlx5_1", "mlx5_1:1 mlx5_10:1"),
            ("=mlx5_1", "mlx5_1:1"),
            ("=mlx5_0:2,mlx5_1:1,absent,", "mlx5_0:2 mlx5_1:1"),
            ("^mlx5_1,mlx5_bond", "mlx5_0:1 mlx5_0:2 irdma0:1"),
            ("^=mlx5_1,mlx5_0:1", "mlx5_0:2 mlx5_10:1 mlx5_bond_0:1 irdma0:1"),
            ("^mlx5_0,^mlx5_1", "mlx5_bond_0:1 irdma0:1"),
            ("\"=mlx5_1, =irdma0\"", "mlx5_1:1 irdma0:1"),
            ("=mlx5_0::0:1,mlx5_1:1:1:0", "mlx5_0:1 mlx5_0:2 mlx5_1:1"),
            ("mlx5_0:0", ""),
        ] {
            let filter = set(&[("NCCL_IB_HCA", text)]).port_filter().unwrap().unwrap().value;
            let allows = |it: &&str| {
                let (device, port) = it.split_once(':').unwrap();
                filter.allows(device, port.parse().unwrap())
            };
            assert_eq!(Vec::from_iter(all.into_iter().filter(allows)).join(" "), allowed, "{text}");
        }
    }

    #[test]
    fn a_comment_starts_after_any_white_space() {
        for (text, value) in [("1\t# v2", "1"), ("'1' \t#a #b", "1"), ("a#b\t#c", "a#b")] {
            assert_eq!(set(&[("NCCL_A", text)]).text("NCCL_A").unwrap().value, value);
        }
    }

    #[test]
    fn the_environment_comes_first_and_then_each_file_and_an_error_says_which() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["user", "absent", "system"].map(|it| folder.path().join(it));
        fs::write(&files[0], "#NCCL_A=9\r\nNCCL_B=0x6a\r\nNCCL_C=2\nNCCL_D=2\nNCCL_E=soon")
            .unwrap();
        fs::write(&files[2], "\nNCCL_A=0152 # octal\nNCCL_B=3\nNCCL_C=3\nNCCL_F=-1\n").unwrap();
        let environment = [("NCCL_C", "1"), ("NCCL_D", "")].map(|(a, b)| (a.into(), b.into()));
        let variables = Variables::of(environment, files.clone());
        let numbers = ["NCCL_A", "NCCL_B", "NCCL_C", "NCCL_D", "NCCL_F"]
            .map(|name| variables.number(name).unwrap().map(|it| it.value));
        assert_eq!(numbers, [Some(106), Some(106), Some(1), None, None]);
        let error = variables.number("NCCL_E").unwrap_err();
        assert!(
            error.message().starts_with(&format!("NCCL_E in {} is", files[0].display())),
            "{error}"
        );
    }
}
