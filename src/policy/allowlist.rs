//! Which hosts a sandbox may reach. Deny beats allow, and what is neither allowed nor opened on request is denied.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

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
const MAX_REQUEST_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Allowlist {
    #[serde(deserialize_with = "allow_rules")]
    pub allow: Vec<Rule>,
    /// What an approver may open.
    #[serde(deserialize_with = "ask_rules")]
    pub ask: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub allow_private: Vec<IpNet>,
    /// What approvers have opened to one session. It counts only as far as `ask` covers it.
    #[serde(skip)]
    opened: Vec<Rule>,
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
    /// `*`, which only `ask` takes. A name of one label is not public, and is left out.
    AnyName,
}

impl Allowlist {
    /// The list of a session to which these requests have been opened.
    pub fn with_opened(self: &Arc<Self>, requests: &[String]) -> Arc<Self> {
        let opened = requests.iter().flat_map(|text| Rule::requested(text)).collect();
        if requests.is_empty() { self.clone() } else { Arc::new(Self { opened, ..Self::clone(self) }) }
    }

    pub fn check(&self, host: &Host, port: u16) -> Result<(), DenialReason> {
        self.check_denied(host, port)?;
        self.allowing(host, port).map(drop).ok_or(DenialReason::NotAllowed)
    }

    pub fn allowing(&self, host: &Host, port: u16) -> Option<&Rule> {
        let opened = self.opened.iter().filter(|_| self.asking(host, port).is_some());
        self.allow.iter().chain(opened).find(|rule| rule.opens(host, port))
    }

    pub fn asking(&self, host: &Host, port: u16) -> Option<&Rule> {
        self.ask.iter().find(|rule| rule.opens(host, port))
    }

    /// Whether the profile itself allows it, with no approver's help.
    pub fn always_allows(&self, host: &Host, port: u16) -> bool {
        self.allow.iter().any(|rule| rule.opens(host, port))
    }

    /// Whether an agent may ask for this: each of its hosts must be allowed or covered by `ask`, on some port of its own.
    pub fn check_request(&self, request: &str) -> Result<(), DenialReason> {
        let rule = Rule::requested(request).map_err(|_| DenialReason::NotAllowed)?;
        let check = |host: &Host, port| {
            self.check_denied(host, port)?;
            let is_covered = self.always_allows(host, port) || self.asking(host, port).is_some();
            is_covered.then_some(()).ok_or(DenialReason::NotAllowed)
        };
        rule.hosts().try_for_each(|host| {
            let [first, second] = rule.ports().map(|port| check(&host, port));
            first.or(second)
        })
    }

    /// What to ask for, in order to reach a destination that is not allowed. A port of zero stands for any.
    pub fn request_for(&self, host: &Host, port: u16) -> Option<String> {
        let rules = self.ask.iter().filter(|rule| rule.covers(host));
        let mut ways = rules.flat_map(|rule| rule.ports().map(|own| (rule, own)));
        let (rule, port) = ways.find(|(_, own)| [0, *own].contains(&port) && self.denying(host, *own).is_none())?;
        // A preset's hosts are needed together.
        let preset = Some(rule.text.clone()).filter(|text| text.starts_with('@') && self.check_request(text).is_ok());
        preset.or(Some(spelling(host, rule.port.map(|_| port))))
    }

    pub fn denying(&self, host: &Host, port: u16) -> Option<&Rule> {
        self.deny.iter().find(|rule| rule.closes(host, port))
    }

    /// Whether a name may be looked up: it must be allowed on some port.
    pub fn check_name(&self, name: &HostName) -> Result<(), DenialReason> {
        let host = Host::Name(name.clone());
        let rules = self.allow.iter().chain(&self.opened).filter(|rule| rule.covers(&host));
        let verdicts = rules.flat_map(Rule::ports).map(|port| self.check(&host, port));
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
    /// A rule that an agent asks for: one name, one address with its port, or a preset. Its text is in normal form, so
    /// that an approver reads the name that would be dialled.
    pub fn requested(text: &str) -> Result<Self, String> {
        if text.len() > MAX_REQUEST_BYTES || text.contains(['*', '/']) && !text.contains("://") {
            return Err("ask for one host, as HOST or HOST:PORT, or for a preset".into());
        }
        let rule = Self::try_from(text.to_owned())?.with_port_if_address()?;
        let host = rule.hosts().next().filter(|_| !text.starts_with('@'));
        Ok(Self { text: host.map_or_else(|| text.into(), |host| spelling(&host, rule.port)), ..rule })
    }

    /// The hosts that it names one by one.
    pub fn hosts(&self) -> impl Iterator<Item = Host> {
        self.patterns.iter().filter_map(|pattern| match pattern {
            Pattern::Name(name) => Some(Host::Name(name.clone())),
            Pattern::Range(range) => Some(Host::Address(range.addr())),
            Pattern::Beneath(_) | Pattern::AnyName => None,
        })
    }

    fn ports(&self) -> [u16; 2] {
        self.port.map_or(WEB_PORTS, |port| [port; 2])
    }

    fn with_port_if_address(self) -> Result<Self, String> {
        match self.port.is_none() && self.is_about_addresses() {
            true => Err(format!("an address needs a port, as in \"{}:443\"", self.text)),
            false => Ok(self),
        }
    }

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
            (Pattern::AnyName, Host::Name(name)) => name.as_str().contains('.'),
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
    let rules = Vec::<Rule>::deserialize(input)?.into_iter();
    rules.map(Rule::with_port_if_address).collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn ask_rules<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Rule>, D::Error> {
    let parse = |text: String| match &*text {
        "*" => Ok(Rule { text, patterns: vec![Pattern::AnyName], port: None }),
        _ => Rule::try_from(text)?.with_port_if_address(),
    };
    Vec::<String>::deserialize(input)?.into_iter().map(parse).collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn spelling(host: &Host, port: Option<u16>) -> String {
    match (host, port) {
        (Host::Address(address), Some(port)) => SocketAddr::new(*address, port).to_string(),
        (_, Some(port)) => format!("{host}:{port}"),
        (_, None) => host.to_string(),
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
    fn a_host_is_opened_only_as_far_as_ask_covers_it_and_deny_does_not() {
        let text = "ask = ['@pypi', '*', 'db.test:5432', '203.0.113.0/24:22']\ndeny = ['bad.test', 'half.test:80']";
        let mut list: Allowlist = toml::from_str(text).unwrap();
        for (asked, want) in [
            ("@npm", Ok(())),
            ("half.test", Ok(())),
            ("db.test:5432", Ok(())),
            ("203.0.113.9:22", Ok(())),
            ("bad.test", Err(Denied)),
            ("a.test:22", Err(NotAllowed)),
            ("1.1.1.1:443", Err(NotAllowed)),
            ("intranet", Err(NotAllowed)),
        ] {
            assert_eq!(list.check_request(asked), want, "{asked}");
            list.opened.push(Rule::requested(asked).unwrap());
        }
        let is_open = |host: &str, port| list.check(&host.parse().unwrap(), port).is_ok();
        assert!(is_open("half.test", 443) && is_open("db.test", 5432) && is_open("registry.npmjs.org", 443));
        for (host, port) in [("half.test", 80), ("bad.test", 443), ("a.test", 22), ("pypi.org", 443), ("intranet", 80)]
        {
            assert!(!is_open(host, port), "{host}:{port}");
        }
        let hint = |host: &str, port| list.request_for(&host.parse().unwrap(), port).unwrap_or_default();
        let hints = [hint("pypi.org", 0), hint("x.test", 443), hint("db.test", 5432), hint("bad.test", 0)];
        assert_eq!(hints, ["@pypi", "x.test", "db.test:5432", ""]);
    }

    #[test]
    fn a_request_is_for_one_host_in_its_normal_form() {
        assert_eq!(Rule::requested("Bücher.Test.:8080").unwrap().text, "xn--bcher-kva.test:8080");
        for text in ["", "*", "*.a.test", "10.0.0.0/8:80", "10.0.0.1", "https://a.test", "a.test,b.test", "@none"] {
            assert!(Rule::requested(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rule_that_could_mislead_is_refused() {
        for rule in ["", "*", "a.*.b", "https://a.b", "a.b/c", "a.b:0", "a b", "@pip", "10.0.0.1", "0x7f.1", "a..b"] {
            assert!(toml::from_str::<Allowlist>(&format!("allow = [{rule:?}]")).is_err(), "{rule}");
        }
    }
}
