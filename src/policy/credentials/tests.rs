use base64::prelude::*;

use super::*;
use crate::policy::masking::{Masker, mask};

/// Fake credentials are assembled at run time, so that no secret scanner flags this file.
fn fill(length: usize) -> String {
    "Zq7".repeat(100)[..length].to_owned()
}

fn fakes() -> Vec<(&'static str, String)> {
    let key = |newline| ["-----BEGIN RSA PRIVATE KEY-----", &fill(64), &fill(64), "-----END RSA"].join(newline);
    let access_key = format!("ASIA{}", fill(16).to_uppercase());
    let login = BASE64_STANDARD.encode(format!("robot:{}", fill(12)));
    vec![
        ("private key", key("\r\n")),
        ("private key", key("\\n")),
        ("sandboxd token", format!("sbxd_{}", Digest::of(b"Zq7"))),
        ("webhook secret", format!("whsec_{}=", fill(43))),
        ("AWS access key", access_key.clone()),
        ("AWS access key", format!("{access_key}\t2026-01-02T03:04:05+00:00\t{}", fill(40))),
        ("AWS secret key", format!("\"SecretAccessKey\": \"{}\"", fill(40))),
        ("AWS secret key", format!("SecretAccessKey: {}", fill(40))),
        ("AWS secret key", format!("$Env:AWS_SECRET_ACCESS_KEY=\"{}\"", fill(40))),
        ("AWS secret key", format!("aws configure set aws_secret_access_key {}", fill(40))),
        ("AWS session token", format!("aws_session_token = {}", fill(200))),
        ("AWS session token", format!("IQoJb3JpS2lu{}", fill(200)).replace("pS", "pZ")),
        ("GitHub token", format!("ghp_{}", fill(36))),
        ("GitHub token", format!("https://ghp_{}:x-oauth-basic@github.com", fill(36))),
        ("GitHub token", format!("https://x-access-token:ghp_{}@github.com", fill(36))),
        ("GitLab token", format!("glrt-t1_{}", fill(20))),
        ("GitLab token", format!("gldt-{}", fill(20))),
        ("Slack token", format!("xoxb-1234-{}", fill(24))),
        ("Slack token", format!("xapp-1-{}-456-{}", "A0123", fill(64))),
        ("Google OAuth token", format!("GOCSPX-{}", fill(28))),
        ("Google OAuth token", format!("ya29.{}", fill(120))),
        ("Google OAuth token", format!("1//0{}", fill(99))),
        ("Cargo token", format!("cio{}", fill(32))),
        ("Docker token", format!("dckr_pat_{}", fill(27))),
        ("Docker login", format!("\"auth\": \"{login}\"")),
        ("Anthropic key", format!("sk-ant-api03-{}", fill(90))),
        ("JSON web token", format!("eyJhbGciOiJIUzI1NiJ9.eyJ{0}.{0}", fill(30))),
        (kinds::URL, format!("postgres://app:{}@localhost.example.org/db", fill(9))),
    ]
}

fn certainty(text: &str) -> Option<Certainty> {
    find_all(text.as_bytes()).first().map(|found| found.certainty)
}

#[test]
fn a_credential_is_found_and_masked_wherever_the_stream_is_cut() {
    for (kind, fake) in fakes() {
        assert!(!mask(&fake).contains("Zq7") && mask(&fake).contains(kind), "{fake}");
        let value = find_all(fake.as_bytes())[0].value;
        for padding in [7 * WINDOW - 20, 8 * WINDOW - 20] {
            let text = format!("{}x = {fake} # {}", "\n".repeat(padding), "y ".repeat(WINDOW));
            for cut in (padding..padding + fake.len() + 6).step_by(17).chain([8 * WINDOW]) {
                let (first, second) = text.as_bytes().split_at(cut);
                let mut scanner = Scanner::default();
                let mut masker = Masker::default();
                [first, second].into_iter().for_each(|chunk| scanner.update(chunk));
                let expected = Found { kind, line: padding as u64 + 1, certainty: Certainty::Certain, value };
                assert_eq!(scanner.finish(), [expected], "{fake} cut at {cut}");
                let shown = [masker.update(first), masker.update(second), masker.finish()].concat();
                assert_eq!(shown.len(), text.len());
                assert!(shown.contains(&b'*') && !shown.windows(3).any(|it| it == b"Zq7"), "{kind} cut at {cut}");
            }
        }
    }
}

#[test]
fn each_different_value_is_found_once_with_its_line() {
    let token = |number: usize| format!("ghp_{}{number:04}\n{}", fill(32), "\n".repeat(99));
    let text: String = (0..900).chain(0..900).map(token).collect();
    let lines: Vec<_> = find_all(text.as_bytes()).iter().map(|found| found.line).collect();
    assert_eq!(lines, (0..900).map(|number| number * 100 + 1).collect::<Vec<_>>());
    assert_eq!(find_all((0..2000).map(token).collect::<String>().as_bytes()).len(), MAX_VALUES + 1);
}

#[test]
fn what_only_looks_secret_raises_no_alarm() {
    let noise = (0u32..100_000).flat_map(|at| hex::decode(Digest::of(&at.to_le_bytes()).to_string()).unwrap());
    let noise: Vec<u8> = noise.collect();
    for text in [
        include_str!("../../../Cargo.lock"),
        include_str!("kinds.rs"),
        include_str!("examples.rs"),
        include_str!("tests.rs"),
        &format!("data:image/png;base64,{}", BASE64_STANDARD.encode(&noise)),
        &BASE64_URL_SAFE.encode(&noise),
        &hex::encode(&noise),
        &format!("AAAA+cio{0}/AAAA AAAA1//0{0}{0}", fill(32)),
        "123e4567-e89b-12d3-a456-426614174000 task-runner-with-a-long-name-that-goes-on-and-on-and-on-and-on",
        "postgres://app:s3cr3t@localhost:5432/db redis://:s3cr3t@127.0.0.1 http://u:s3cr3t@[::1]/",
        "https://x:$TOKEN@h.org https://x:${TOKEN}@h.org https://%s:%s@h.org https://x:%TOKEN%@h.org ssh://git@h:22/r@v1",
        "if line == '-----BEGIN PRIVATE KEY-----': pass",
        "postgres://postgres:postgres@db:5432/app mysql://shop:shop@db amqp://guest:guest@rabbit",
        "grep -r 'http://user:pass@complex.url.com' https://me:YOUR_API_KEY@h.org https://me:changeme@h.org",
        "docker://alpine:3.20@sha256:beefdbd8a1da6d2915566fde36db9db0b524eb737fc57cd1367effd16dc0d06d",
        "http://mail.example.org:8025?to=someone@example.org",
        "AKIAIOSFODNN7EXAMPLE aws_secret_access_key = wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
        "ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx xoxb-1234-your-bot-token-here glpat-XXXXXXXXXXXXXXXXXXXX",
        "https://x-access-token:ghp_xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx@github.com",
        "https://hooks.slack.com/services/T00000000/B00000000/XXXXXXXXXXXXXXXXXXXXXXXX",
        r#"{"auth": "dXNlcm5hbWU6cGFzc3dvcmQ=", "auth": "authentication"}"#,
    ] {
        assert_eq!(find_all(text.as_bytes()), [], "{}", &text[..40]);
    }
}

#[test]
fn a_password_that_a_person_may_have_chosen_is_doubtful_and_a_generated_one_is_certain() {
    let of = |password: &str| certainty(&format!("https://me:{password}@example.org"));
    for password in ["hunter2", "Summer2024!", "correct-horse", "p%40ss%20w0rd"] {
        assert_eq!(of(password), Some(Certainty::Doubtful), "{password}");
    }
    for seed in 0..500u32 {
        let digest = Digest::of_value(&seed).to_string();
        let base64 = BASE64_URL_SAFE_NO_PAD.encode(hex::decode(&digest).unwrap());
        assert!(of(&base64[..8]).is_some() && of(&digest[..12]).is_some(), "{seed}");
        assert_eq!(of(&base64[..32]), Some(Certainty::Certain), "{seed}");
    }
}

#[test]
fn filler_beside_a_real_token_does_not_hide_it() {
    for filler in ["EXAMPLE", "xxxxxxxxxx", "MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"] {
        for text in [format!("ghp_{}{filler}", fill(36)), format!("glpat-{filler}{}", fill(20))] {
            assert!(certainty(&text).is_some() && !mask(&text).contains("Zq7"), "{text}");
        }
    }
    assert!(certainty(&format!("https://me:password_{}@example.org", fill(12))).is_some());
}

#[test]
fn a_token_as_a_url_s_user_is_found_beside_its_password() {
    let text = format!("https://ghp_{}:{}@github.com", fill(36), "hunter2");
    let found: Vec<_> = find_all(text.as_bytes()).iter().map(|found| (found.kind, found.certainty)).collect();
    assert_eq!(found, [("GitHub token", Certainty::Certain), (kinds::URL, Certainty::Doubtful)]);
    assert_eq!(mask(&text), "https://[masked GitHub token]:[masked password in a URL]@github.com");
}

#[test]
fn keys_that_differ_only_far_into_them_are_different_values() {
    let key = |end: &str| format!("-----BEGIN {}-----\n{}{end}", "PRIVATE KEY", (fill(64) + "\n").repeat(100));
    assert_ne!(find_all(key("").as_bytes())[0].value, find_all(key(&fill(64)).as_bytes())[0].value);
}
