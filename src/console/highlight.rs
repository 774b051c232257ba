//! Syntax highlighting for commands. Every character is shown in its place, however the line is tokenized.

use std::sync::LazyLock;

use regex::Regex;

use super::text::Text;

const CLASSES: [&str; 6] = ["credential", "string", "operator", "variable", "redirect", "word"];

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let kinds = [
        r"\[masked [\w ]{1,40}\]",
        r#"'[^']*'|"(?:[^"\\]|\\.)*""#,
        r"\$\(|[|&;()`\n]",
        r"\$\{[^}]*\}|\$[\w@*#?!$-]+",
        r"[0-9&]?[<>]+&?",
        r#"(?:[^\s|&;()<>`'"$\\\[]|\\.)+"#,
    ];
    Regex::new(&format!("(?s)({})", kinds.join(")|("))).expect("valid patterns")
});

pub fn highlight(line: &str) -> Text {
    let mut text = Text::default();
    let mut from = 0;
    let mut starts_command = true;
    for groups in TOKEN.captures_iter(line) {
        let token = groups.get_match();
        let found = groups.iter().skip(1).zip(CLASSES).find(|(group, _)| group.is_some());
        let class = match found.map_or("", |(_, class)| class) {
            "word" if starts_command && token.as_str().contains('=') => "variable",
            "word" if std::mem::take(&mut starts_command) => "program",
            "word" => "",
            other => other,
        };
        starts_command |= class == "operator" && token.as_str() != ")";
        text.push("", &line[from..token.start()]);
        text.push(class, token.as_str());
        from = token.end();
    }
    text.push("", &line[from..]);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_character_is_kept() {
        for line in ["A=1 ls -l | grep \"a b\" >out 2>&1", "echo 'open", "a\\", "$(x)`y`${z", "é [ -f x ] &&\n\tb"] {
            assert_eq!(highlight(line).0.into_iter().map(|(_, text)| text).collect::<String>(), line);
        }
    }

    #[test]
    fn each_program_of_a_line_stands_out() {
        let programs = highlight("A=1 ls x; rm $(id) y | wc").0.into_iter().filter(|(class, _)| *class == "program");
        assert_eq!(programs.map(|(_, text)| text).collect::<Vec<_>>(), ["ls", "rm", "id", "wc"]);
    }
}
