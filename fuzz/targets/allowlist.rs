//! A rule and a host, on two lines.

#![no_main]

use sandboxd_fuzz::policy::{Allowlist, Host, Rule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (rule, host) = text.split_once('\n').unwrap_or((text, text));
    let (rule, Ok(host)) = (Rule::try_from(rule.to_owned()), host.parse::<Host>()) else { return };
    let normal = host.to_string();
    assert_eq!(normal.parse::<Host>().unwrap().to_string(), normal, "a normal form is its own");
    assert!(Allowlist::default().check(&host, 443).is_err());
    let Ok(rule) = rule else { return };
    let mut both = Allowlist::default();
    both.allow.push(rule.clone());
    both.deny.push(rule);
    assert!([22, 80, 443].into_iter().all(|port| both.check(&host, port).is_err()), "deny beats allow");
});
