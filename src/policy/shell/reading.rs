//! Reads a command. A line holds programs, and a program such as `sh -c` may hold a line, so the parser, the builtins
//! and the wrappers all come back to the two methods here.

use super::{
    analysis::Analysis,
    builtins, names,
    parser::Parser,
    script::{Dialect, Invocation, Script, TOO_COMPLEX, UNREADABLE},
    word::Word,
    wrappers,
};
use crate::model::{Command, Program};

impl Script {
    /// Parses a command, in time and memory proportional to its length.
    pub fn of(command: &Command) -> Self {
        let mut analysis = Analysis::default();
        command.env.iter().for_each(|(name, value)| analysis.assign(name, &Word::of(value)));
        match &command.program {
            Program::Shell(line) => analysis.read_line(line, Dialect::Bash),
            Program::Argv(argv) => analysis.invoke(argv.iter().map(|word| Word::of(word)).collect(), Vec::new(), None),
        }
        analysis.conclude()
    }
}

impl Analysis {
    pub fn read_line(&mut self, line: &str, dialect: Dialect) {
        if line.contains(|c: char| c.is_control() && c != '\n' && c != '\t') {
            self.note("it has a control character");
        }
        self.descend(line.len(), |analysis| Parser::new(line, dialect, analysis).script());
    }

    /// Notes a program, and what it would run in turn. `shell` is the one that starts it, if one does.
    pub fn invoke(&mut self, words: Vec<Word>, wrapped_in: Vec<Word>, shell: Option<Dialect>) {
        if !self.has_room_for_invocation() {
            return self.doubt(TOO_COMPLEX);
        }
        let size = words.iter().chain(&wrapped_in).map(Word::size).sum();
        let invocation = Invocation { words, wrapped_in, is_in_shell: shell.is_some() };
        self.descend(size, |analysis| {
            let program = invocation.words.first().ok_or(UNREADABLE)?;
            let name = program.file_name().ok_or("the name of a program is not literal")?;
            // An option or a keyword in this place shows that something before it was misread.
            if name.starts_with('-') || names::is_reserved_word(name) {
                return Err(UNREADABLE);
            }
            if program.literal().is_none_or(|path| path.contains('/')) {
                analysis.executed.insert(name.into());
            }
            if let Some((builtin, dialect)) = program.literal().zip(shell) {
                builtins::examine(builtin, &invocation.words[1..], dialect, analysis)?;
            }
            wrappers::examine(name, &invocation, shell, analysis)
        });
        self.add_invocation(invocation);
    }
}
