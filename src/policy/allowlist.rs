//! Which hosts a sandbox may reach. Deny beats allow, and what is not allowed is denied.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de::Error as _};

use super::{
    Host, HostName,
    address::{innermost, is_private},
    host::unbracket,
};
use crate::model::DenialReason;

const PRESETS: [(&str, &str); 5] = [
    ("@pypi", "pypi.org files.pythonhosted.org"),
    ("@npm", "registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com"),
    ("@crates", "crates.io index.crates.io static.crates.io"),
    (
        "@github",
        "github.com api.github.com codeload.github.com raw.githubusercontent.com objects.githubusercontent.com \
         release-assets.githubusercontent.com lfs.github.com github-cloud.githubusercontent.com \
         github-cloud.s3.amazonaws.com media.githubusercontent.com",
    ),
    ("@debian", "deb.debian.org security.debian.org"),
];
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allowlist {
    #[serde(deserialize_with = "allow_rules")]
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub allow_private: Vec<IpNet>,
}

/// `host`, `*.host`, an address or a CIDR, each with an optional `:port`; or a preset.
/// Without a port, an allow rule covers 80 and 443, and a deny rule covers them all.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Rule {
    pub text: String,
    patterns: Vec<Pattern>,
    port: Option<u16>,
}

#[derive(Clone, Debug)]
enum Pattern {
    Name(HostName),
    Beneath(HostName),
    Range(IpNet),
}

impl Allowlist {
    pub fn check(&self, host: &Host, port: u16) -> Result<(), DenialReason> {
        self.check_denied(host, port)?;
        self.allowing(host, port).map(drop).ok_or(DenialReason::NotAllowed)
    }

    pub fn allowing(&self, host: &Host, port: u16) -> Option<&Rule> {
        self.allow.iter().find(|rule| rule.opens(host, port))
    }

    pub fn denying(&self, host: &Host, port: u16) -> Option<&Rule> {
        self.deny.iter().find(|rule| rule.closes(host, port))
    }

    /// Whether a name may be looked up: it must be allowed on some port.
    pub fn check_name(&self, name: &HostName) -> Result<(), DenialReason> {
        let host = Host::Name(name.clone());
        let rules = self.allow.iter().filter(|rule| rule.covers(&host));
        let ports = rules.flat_map(|rule| rule.port.map_or(WEB_PORTS, |port| [port; 2]));
        let verdicts = ports.map(|port| self.check_denied(&host, port));
        verdicts.reduce(Result::or).unwrap_or(Err(DenialReason::NotAllowed))
    }

    /// Whether the address that an allowed host stands for may be dialled. `own` are this machine's addresses.
    pub fn check_address(&self, address: IpAddr, port: u16, own: &[IpAddr]) -> Result<(), DenialReason> {
        let inner = innermost(address);
        self.check_denied(&Host::Address(address), port)?;
        self.check_denied(&Host::Address(inner), port)?;
        let guarded = is_private(inner) || own.contains(&inner) || own.contains(&address);
        match guarded && !self.allow_private.iter().any(|range| range.contains(&inner)) {
            true => Err(DenialReason::PrivateAddress),
            false => Ok(()),
        }
    }

    fn check_denied(&self, host: &Host, port: u16) -> Result<(), DenialReason> {
        self.denying(host, port).map_or(Ok(()), |_| Err(DenialReason::Denied))
    }
}

impl Rule {
    /// Whether the rule matches as an allow rule: without a port, it covers only 80 and 443.
    pub fn opens(&self, host: &Host, port: u16) -> bool {
        self.port.map_or(WEB_PORTS.contains(&port), |own| own == port) && self.covers(host)
    }

    /// Whether the rule matches as a deny rule: without a port, it covers every port.
    pub fn closes(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|own| own == port) && self.covers(host)
    }

    pub fn is_about_addresses(&self) -> bool {
        matches!(self.patterns[..], [Pattern::Range(_)])
    }

    /// Whether the rule is about this host, on any port.
    pub fn covers(&self, host: &Host) -> bool {
        self.patterns.iter().any(|pattern| match (pattern, host) {
            (Pattern::Name(own), Host::Name(name)) => own == name,
            (Pattern::Beneath(parent), Host::Name(name)) => name.is_beneath(parent),
            (Pattern::Range(range), Host::Address(address)) => range.contains(address),
            _ => false,
        })
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (hosts, port) = match text.rsplit_once(':') {
            _ if text.contains("://") => return Err(format!("{text:?} is a URL; give only its host and port")),
            _ if text.starts_with('@') => (preset(&text)?, None),
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (host, Some(port.ok_or_else(|| format!("the port in {text:?} must be 1 to 65535"))?))
            }
            _ => (text.as_str(), None),
        };
        let patterns = match text.starts_with('@') {
            true => hosts.split_whitespace().map(str::parse).collect::<Result<_, _>>()?,
            false => vec![hosts.parse()?],
        };
        Ok(Self { text, patterns, port })
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.strip_prefix("*."), unbracket(text).parse()) {
            (Some(parent), _) => parent.parse().map(Self::Beneath),
            (None, Ok(range)) => Ok(Self::Range(range)),
            (None, Err(_)) => Ok(match text.parse()? {
                Host::Name(name) => Self::Name(name),
                Host::Address(address) => Self::Range(address.into()),
            }),
        }
    }
}

fn preset(name: &str) -> Result<&'static str, String> {
    let found = PRESETS.iter().find(|(own, _)| *own == name).map(|(_, hosts)| *hosts);
    found.ok_or_else(|| format!("{name:?} is not a preset; there are {}", PRESETS.map(|(own, _)| own).join(", ")))
}

fn allow_rules<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Rule>, D::Error> {
    let rules = Vec::<Rule>::deserialize(input)?;
    match rules.iter().find(|rule| rule.port.is_none() && rule.is_about_addresses()) {
        Some(rule) => Err(D::Error::custom(format!("an allowed address needs a port, as in \"{}:443\"", rule.text))),
        None => Ok(rules),
    }
}

#[cfg(test)]
mod tests {
    use DenialReason::*;

    use super::*;

    fn list() -> Allowlist {
        let text = r#"
            allow = ["@pypi", "*.Example.org.", "db.internal:5432", "bücher.test", "203.0.113.0/24:22", "[2606:4700::1]:53"]
            deny = ["tracker.example.org", "api.example.org:80", "1.2.3.0/24"]
            allow_private = ["10.2.0.0/16"]"#;
        toml::from_str(text).unwrap()
    }

    #[test]
    fn hosts_are_allowed_only_as_the_rules_say() {
        for (host, port, want) in [
            ("pypi.org", 443, Ok(())),
            ("PyPI.org.", 80, Ok(())),
            ("pypi.org", 22, Err(NotAllowed)),
            ("evil.pypi.org", 443, Err(NotAllowed)),
            ("a.b.example.org", 443, Ok(())),
            ("example.org", 443, Err(NotAllowed)),
            ("notexample.org", 443, Err(NotAllowed)),
            ("tracker.example.org", 443, Err(Denied)),
            ("api.example.org", 80, Err(Denied)),
            ("api.example.org", 443, Ok(())),
            ("db.internal", 5432, Ok(())),
            ("db.internal", 443, Err(NotAllowed)),
            ("xn--bcher-kva.test", 443, Ok(())),
            ("203.0.113.9", 22, Ok(())),
            ("203.0.113.9", 443, Err(NotAllowed)),
            ("[2606:4700::1]", 53, Ok(())),
        ] {
            assert_eq!(list().check(&host.parse().unwrap(), port), want, "{host}:{port}");
        }
    }

    #[test]
    fn a_name_resolves_only_if_some_port_is_open() {
        for (name, want) in
            [("api.example.org", Ok(())), ("tracker.example.org", Err(Denied)), ("x.y", Err(NotAllowed))]
        {
            assert_eq!(list().check_name(&name.parse().unwrap()), want, "{name}");
        }
    }

    #[test]
    fn private_and_own_addresses_need_allow_private() {
        let own = ["9.9.9.9".parse().unwrap()];
        for (address, want) in [
            ("1.1.1.1", Ok(())),
            ("10.2.0.7", Ok(())),
            ("::ffff:10.2.0.7", Ok(())),
            ("10.3.0.7", Err(PrivateAddress)),
            ("169.254.169.254", Err(PrivateAddress)),
            ("9.9.9.9", Err(PrivateAddress)),
            ("::ffff:9.9.9.9", Err(PrivateAddress)),
            ("64:ff9b::1.2.3.4", Err(Denied)),
        ] {
            assert_eq!(list().check_address(address.parse().unwrap(), 443, &own), want, "{address}");
        }
    }

    #[test]
    fn a_rule_that_could_mislead_is_refused() {
        for rule in ["", "*", "a.*.b", "https://a.b", "a.b/c", "a.b:0", "a b", "@pip", "10.0.0.1", "0x7f.1", "a..b"] {
            assert!(toml::from_str::<Allowlist>(&format!("allow = [{rule:?}]")).is_err(), "{rule}");
        }
    }
}
