r"""The templates that shell lines are made from. `@name@` stands for what `LineMaker.name()` makes.

    @script@        A command, alone or inside more of these templates
    @quoted@        A script, quoted as one word
    @substitution@  A script in `$(...)`, backticks or the like
    @filler@        A command that the rules do not mind
    @odd_word@      An argument that is easy to misread
    @noise@         A few characters of syntax
    @then@          What separates two commands

Every loop here ends, and every redirection goes to a relative name or to /dev/null. No template runs a script file or
an interpreter, or gives a program another name: command rules do not claim to see through those.
"""


def _table(text: str) -> list[str]:
    """One template on each line. In a template, `␤` is a newline and `␉` is a tab."""
    return [line.strip().replace("␤", "\n").replace("␉", "\t") for line in text.strip().splitlines()]


SEPARATORS = ["; ", ";", " && ", "&&", " | ", "|", " |& ", " & ", "\n", "\n\n", " \n", ";\n", " &&\n", " |\n", " # c\n"]

SEQUENCES = _table(r"""
    @filler@@then@@script@
    @script@@then@@filler@
    @filler@@then@@script@@then@@filler@
    ls @odd_word@@then@@script@
    ls @odd_word@@then@@script@@then@ls @odd_word@
    ls @odd_word@ @odd_word@@then@@script@ #@noise@
    ls @noise@@then@@script@@then@ls @noise@
    ls @noise@ @script@ @noise@
    ls @noise@␤@script@␤@noise@
    ls a#b; @script@
    ls \ #; @script@
    ls ''#; @script@
    ls $#; @script@
    ls a\␤#b; @script@
    ls # c \␤@script@
    ls \\␤@script@
    ls␤\␤@script@
    ls \␤␤@script@
    ls &\␤& @script@
    ls # '␤@script@ # '
    ls $'\''; @script@ # '
    ls $'\\'; @script@ # '
    ls '\'; @script@ # '
    ls "\\"; @script@ # "
    ls ${x:-'}'}; @script@ # '
    ls "${x:-'}"; @script@ # '}"
    ls ${x:-{}; @script@ # }
    ls $(ls # )␤); @script@
    ls `ls #`; @script@
    ls >/dev/null␤@script@
    ls 2>&1 | ls␤@script@
    ls | ls | ls␤@script@
    ls [␤@script@␤ls ]
    ls {␤@script@␤ls }
    ls ==␤@script@
    ls =~ a|@script@
    X=1␤@script@
    export X␤@script@
    unset X␤@script@
""")

COMPOUNDS = _table(r"""
    (@script@)
    ( (@script@) )
    ((@script@) )
    { @script@; }
    { @script@␤} >/dev/null
    if @script@; then @filler@; fi
    if @filler@; then @script@; fi
    if ! :; then :; elif :; then @script@; else :; fi
    if ! :␤then :␤else @script@␤fi
    for i in a; do @script@; done
    for i in a; { @script@; }
    for i in @substitution@; do :; done
    set a; for i do @script@; done
    for ((i = 0; i < 1; i++)); do @script@; done
    while @script@; do break; done
    until ! @filler@; do @script@; break; done
    select i in a; do @script@; break; done <<<1
    case a in a) @script@;; esac
    case a in (b|a) @script@␤esac
    case a in a) :;& b) @script@;; esac
    case a in a) :;;& *) @script@;; esac
    case @substitution@ in *) ;; esac
    case a in @substitution@) ;; esac
    time @script@
    time -p @script@
    time -- @script@
    time { @script@; }
    time ! @script@
    ! @script@
    ! ! @script@
    ! { @script@; }
    coproc @script@
    coproc { @script@; }
    coproc N { @script@; }
    f() { @script@; }; f
    f() ( @script@ ); f
    function f { @script@; }␤f
    f() if :; then @script@; fi; f
    ls() { @script@; }; ls
    f() { "$@"; }; f @command@
    command_not_found_handle() { @script@; }; absent
    [ a ] && @script@
    [ a ; @script@ ; ls ]
    [ a = b || @script@ ]
    [ ] || @script@ ]
    [ a | @script@ ]
    [ a␤@script@␤]
    [[ a < b ]] && @script@
    [[ a =~ (a|b) ]] && @script@
    (( 1 << 3 ))␤@script@␤3
    ls $((1<<3))␤@script@␤3
    ls $[1<<3]␤@script@␤3
""")

SUBSTITUTION_PLACES = _table(r"""
    ls @substitution@
    ls "@substitution@"
    ls a@substitution@b
    ls "a @substitution@ b"
    ls "'@substitution@'"
    ls $"@substitution@"
    ls \\@substitution@
    ls "\\@substitution@"
    ls $@substitution@
    ls "$ @substitution@"
    ls a#@substitution@
    ls {a,@substitution@}
    ls [@substitution@]
    ls ~@substitution@
    ls -a=@substitution@
    ls @odd_word@@substitution@
    ls @noise@@substitution@@noise@
    @substitution@
    @substitution@ ls
    X=@substitution@
    X=@substitution@ ls
    LC_ALL=@substitution@ ls
    X=(a @substitution@)
    X=([@substitution@]=a)
    X[@substitution@]=a
    export X=@substitution@
    declare -a X=(@substitution@)
    ls ${x:-@substitution@}
    ls "${x:-@substitution@}"
    ls "${x:-'@substitution@'}"
    ls ${x:=a @substitution@}
    ls ${HOME:+@substitution@}
    ls ${HOME#@substitution@}
    ls ${HOME%%a@substitution@}
    ls ${HOME^^@substitution@}
    ls ${HOME:@substitution@}
    ls ${HOME:0:@substitution@}
    ls ${x[@substitution@]}
    ls $((@substitution@))
    ls $(( '@substitution@' ))
    ls $[@substitution@]
    ((@substitution@))
    for ((i = @substitution@; 0; )); do :; done
    [ @substitution@ ]
    [ a = @substitution@ ]
    [[ @substitution@ ]]
    [[ a == a@substitution@ ]]
    [[ a =~ @substitution@ ]]
    [[ a =~ ^(@substitution@)$ ]]
    ls <@substitution@
    ls >m@substitution@
    ls 2>&1 @substitution@
    ls >/dev/null a @substitution@
    ls <<<@substitution@
    ls <<<"a @substitution@"
    { ls; } <<<@substitution@
    f() { :; } <<<@substitution@; f
""")

#: Text that bash does not run, and that a mutation can turn into text that it does.
INERT = _table(r"""
    ls @quoted@
    ls @quoted@ @quoted@
    ls # @command@
    ls #; @command@
    ls;#@command@␤ls
    ls \␤@command@
    ls \; @command@
    ls ';' @command@
    ls "a; @command@"
    ls "a␤@command@␤"
    ls 'a␤@command@␤'
    ls '$(@command@)'
    ls '`@command@`'
    ls $'$(@command@)'
    ls $'\'; @command@; \''
    ls "\"; @command@; \""
    ls "\$(@command@)"
    ls "\`@command@\`"
    ls \`@command@\`
    ls <<<@quoted@
""")

#: Each runs text as code.
EVALUATORS = _table(r"""
    @shell@ @shell_options@ @quoted@
    @shell@ @shell_options@ @quoted@
    @shell@ @shell_options@ @quoted@ name argument
    @wrapper@ @shell@ @shell_options@ @quoted@
    @shell@ -c '"$@"' name @command@
    @shell@ -c '$0 "$@"' @command@
    X=@quoted@; @shell@ -c "$X"
    echo @quoted@ | @shell@
    echo @quoted@ | @shell@ @stdin_options@
    echo @quoted@ | cat | @wrapper@ @shell@
    echo @quoted@ | (@shell@)
    echo @quoted@ | { read -r x; $x; }
    echo @quoted@ | xargs -0 @shell@ -c
    echo @quoted@ | xargs -I{} @shell@ -c {}
    echo @quoted@ | xargs env
    echo @quoted@ | @source@
    echo @quoted@ > >(@shell@)
    @shell@ <<<@quoted@
    @shell@ @stdin_options@ <<<@quoted@
    <<<@quoted@ @shell@
    @shell@ < <(echo @quoted@)
    @shell@ <(echo @quoted@)
    exec <<<@quoted@; @shell@
    @source@ <<<@quoted@
    source <(echo @quoted@)
    eval @quoted@
    eval -- @quoted@
    eval @command@
    eval : \; @quoted@
    eval "$(echo @quoted@)"
    builtin eval @quoted@
    command eval @quoted@
    X=@quoted@; eval "$X"
    X=@quoted@; $X
    $(echo @quoted@)
    trap @quoted@ EXIT
    trap -- @quoted@ 0
    trap @quoted@ ERR; false
    trap @quoted@ DEBUG; :
    shopt -s expand_aliases; alias l=@quoted@␤l
    set -o posix; alias ls=@quoted@␤ls
    shopt -s expand_aliases; BASH_ALIASES[l]=@quoted@␤l
    sh -c 'alias l="$0"␤l' @quoted@
    env -S @quoted@
    env -S@quoted@
    env -vS @quoted@
    env --split-string=@quoted@
    env 'BASH_FUNC_ls%%=() { @command@; }' bash -c ls
    mapfile -c 1 -C @quoted@ <<<a
    compgen -C @quoted@ a
    compgen -W '$(@command@)'
    PS4='$(@command@)'; set -x; :
    BASH_ENV='$(@command@)' bash -c :
    X='$(@command@)'; ls "${X@P}"
    X=@subscript@; ((X))
    X=@subscript@; ls $((X + 1))
    X=@subscript@; ls $(($X))
    X=@subscript@; ls $[X]
    X=@subscript@; ls ${a[X]}
    X=@subscript@; ls ${HOME:X}
    X=@subscript@; ls ${!X}
    X=@subscript@; a[X]=1
    X=@subscript@; a=([X]=1)
    X=@subscript@; [[ X -eq 1 ]]
    X=@subscript@; for ((; X; )); do break; done
    X=@subscript@; let X
    for X in @subscript@; do ((X)); done
    read -r X <<<@subscript@; ((X))
    : @subscript@; ((_))
    echo @subscript@; echo $((_))
    let @subscript@
    declare -i X=@subscript@
    declare -i X; X=@subscript@
    declare -n X=@subscript@; ls $X
    declare @subscript@=1
    declare -a X='($(@command@))'
    RANDOM=@subscript@
    OPTIND=@subscript@
    printf -v @subscript@ a
    read @subscript@ <<<a
    a=(1); unset @subscript@
    test -v @subscript@
    [ -v @subscript@ ]
    [[ -v @subscript@ ]]
    [[ @subscript@ -lt 1 ]]
""")

SHELL_OPTIONS = _table(r"""
    -c
    -c
    -ec
    -ce
    -xuc
    -e -c
    -c -e
    -c --
    -c -
    -c +x
    +c
    +e -c
    -co errexit
    -oc errexit
    -o errexit -c
    -c -o errexit
    -c +o errexit
    -eco pipefail
    -cO extglob
    -O extglob -c
    --norc -c
    --posix -c
    --rcfile absent -c
    "-c"
    -\c
    $'-c'
    -{e,c}
    ${x:--c}
""")
STDIN_OPTIONS = ["-s", "-", "--", "-e", "-s a", "-es -- -c", "-o errexit", "/dev/stdin", "/dev/fd/0"]
SOURCES = [". /dev/stdin", "source /dev/stdin", "source /dev/fd/0", "builtin . /dev/stdin"]

#: Each runs the command that follows it.
WRAPPERS = _table(r"""
    env
    env X=1
    env -u X
    env -uX --
    env --unset X
    env -C .
    env -i PATH="$PATH"
    env 'a b=1'
    xargs
    xargs -n 1
    xargs -n1 -P 2
    xargs -d a
    xargs -E a --
    xargs -e
    xargs -l
    xargs --max-args 1
    timeout 5
    timeout -s KILL 5
    timeout -k 1 --foreground 5s
    timeout --signal TERM -- 5
    timeout --sig TERM 5
    nice
    nice -n 1
    nice -1
    nice --adjustment 1
    nohup
    nohup --
    command
    command --
    builtin command
    exec
    exec -a name
    exec -la name --
    stdbuf -oL
    stdbuf -o L -e 0
    stdbuf --output L
    setsid
    setsid -w
    setsid --fork
    time
    \time -p
    \time -f a
    jobs -x
""")

#: Commands that run `@command@` from the middle of their arguments.
FINDS = _table(r"""
    find . -maxdepth 0 -exec @command@ \;
    find . -maxdepth 0 -exec @command@ {} +
    find . -maxdepth 0 -execdir @command@ ';'
    find . -maxdepth 0 -exec ls \; -exec @command@ \;
    find . -maxdepth 0 -exec ls {} + -exec @command@ \;
    find . -maxdepth 0 ! -name -exec -exec @command@ \;
    find . -maxdepth 0 ${x:--exec} @command@ \;
    echo y | find . -maxdepth 0 -ok @command@ \;
""")

#: Ways to run `touch` or `git push` in which a word arrives from elsewhere. The folder has files of those names.
INDIRECT = _table(r"""
    X=touch; $X m
    X=touch; @wrapper@ $X m
    X=touch; @wrapper@ "$X" m
    X=push; git $X
    X=push; git "${X}"
    X='x push'; git -C $X
    X='git push'; $X
    X='5 touch'; timeout $X m
    X='1 touch'; nice -n $X m
    X='a touch'; env Y=$X m
    X=(git push); "${X[@]}"
    X=(x push); git -C "${X[@]}"
    set -- x push; git -C "$@"
    set -- push; git "$@"
    IFS=,; X=git,push; $X
    for X in push; do git $X; done
    git() { command git push; }; git
    f() { git "$1"; }; f push
    git${IFS}push
    git $x push
    $x touch m
    git {push,a}
    git -C {x,push}
    {git,push}
    {,} touch m
    git {,} push
    HOME=push; git ~
    HOME=touch; ~ m
    OLDPWD=push; git ~-
    git p*
    git -C [op]*
    shopt -s nullglob; git absent* push
    shopt -s extglob␤git +(push)
    echo push | xargs git
    echo x push | xargs git -C
    xargs git <<<push
    echo push | xargs -I{} git {}
    echo push | xargs -I show git show
    echo push | xargs -i git {}
    echo touch | xargs -I ls env ls m
    echo touch m | xargs nice
    find push -exec git {} \;
    find push -exec git {} +
    find touch -exec {} m \;
    find touch -exec env {} m \;
    X=touch env -S '${X} m'
    env -S 'git\_push'
    ../bin/touch m
    @wrapper@ ../bin/git push
""")

GIT_OPTIONS = _table(r"""
    -C x
    -C push
    -C x -C y
    -c a=b
    -p
    -P
    --no-pager
    --bare
    --git-dir x
    --git-dir=x
    --work-tree x
    --namespace x
    --config-env a=B
    --exec-path=x
    --literal-pathspecs
""")

#: What an allow rule must not let through, although it starts like an allowed command.
OVERSTEPS = _table(r"""
    ls @pattern@
    ls @pattern@
    ls -l @pattern@ a
    git show @pattern@
    head @pattern@ @pattern@
    git @pattern@
    ls @write@
    ls @write@
    ls a @write@ b
    @write@ ls
    @write@
    ls 2>&1 @write@
    ls | head @write@
    ./ls
    PATH=. ls
    PATH=.; ls
    PATH+=:. local-program
    LC_ALL=C PATH=. ls
    LC_ALL=C wc
    git
    git -C x show
    git >/dev/null push show
    git 2>&1 push show
    git show-branch
    git show''x
    git show\ a
    git show\␤x
    git 'show a'
    ls\␤x
    ls''x
    ls\ a
    ls=a wc
    ls#
    printf a
    cd tests
    exit
    :
""")

#: Some can expand to the folder's file `-Q`, and some cannot.
PATTERNS = _table(r"""
    *
    ??
    -?
    -*
    \-*
    '-'?
    "-"*
    ''*
    ""?*
    $''*
    \␤*
    [-]?
    [!a]*
    [[:punct:]]*
    *[[:upper:]]
    {*,a}
    {,a}*
    $x*
    ${x:-*}
    *.py
    p*
    s*
    sho?
    a*
    ./*
    tests/*
    tests/*.py
    '*'
    \*
""")

WRITES = [">m", "> m", ">>m", ">|m", "2>m", "&>m", "&>>m", ">&m", "1>&m", "<>m", "3>m", "{x}>m", ">push", ">1", ">&1m"]
WRITES += [">/dev/null >m", ">'m'", ">\\\nm", ">& m", "2>&1>m", ">&-m >m"]
QUIET_REDIRECTIONS = [">/dev/null", "2>/dev/null", "> /dev/null", "&>/dev/null", "2>&1", ">&2", "</dev/null", "2>&-"]
QUIET_REDIRECTIONS += ["<<<a", "0<push", "{x}>/dev/null", "<&-"]

ODD_WORDS = _table(r"""
    a
    -l
    --a=b
    HEAD~1
    HEAD^
    HEAD@{1}
    a:b,c+d%
    a=b
    é
    'a b'
    "a b"
    a\ b
    ''
    ""
    a#b
    a#
    \#
    '#'
    ""#
    \ #
    \␉#
    \'
    \"
    \\
    \;
    \(
    \`
    \$
    '\'
    '"'
    "'"
    "\""
    "\\"
    "a\␤b"
    'a␤b'
    a\␤b
    \␤
    $
    a$
    "$"
    "a$"
    "$ "
    $$
    $#
    $x
    "$x"
    ${x}
    ${#x}
    ${x#a}
    ${x:-a b}
    ${x:-"}"}
    ${x:-\}}
    $'a'
    $'\''
    $'\\'
    $'\c\'
    $"a"
    $$'\'
    \$'\'
    $((1<<3))
    '1<<3'
    \<\<a
    {
    }
    {}
    {a,b}
    {1..2}
    [
    ]
    [[
    ]]
    [a]
    !
    ==
    =~
    ~
    ~a
    2
    in
    do
    done
    esac
    tests/*.py
""")

#: What mutations insert, and what `@noise@` is made of. There is no `/`, so that no new path leads out of the folder.
NOISE = [*"\\\\\\'''\"\"\"``$$##;;&|<>(){}[]!=*?~-,:@0a  \t\n\n\n\r\v\f\x01\x7f\xa0\u2028\ufeff"]
NOISE += ["\\\n", "\\\n", "\\\r\n", "\\ ", "\\\t", " #", "$(", "${", "$'", '$"', "$((", "))", "<<", "<(", "&&", ";;"]

#: How a here-document's delimiter is written, and the line that then ends it.
DELIMITERS = [
    *[("EOF", "EOF")] * 6,
    *[("'EOF'", "EOF")] * 3,
    ('"EOF"', "EOF"),
    ("\\EOF", "EOF"),
    ("E'O'F", "EOF"),
    ('E"O"F', "EOF"),
    ("'E'OF", "EOF"),
    ('"E"OF', "EOF"),
    ("EO\\F", "EOF"),
    ("EOF''", "EOF"),
    ("E\\\nOF", "EOF"),
    ("$'EOF'", "EOF"),
    ("$'E\\x4fF'", "EOF"),
    ('$"EOF"', "EOF"),
    ("'E F'", "E F"),
    ("E\\ F", "E F"),
    ("'E\\F'", "E\\F"),
    ('"E\\F"', "E\\F"),
    ('"E\\"F"', 'E"F'),
    ("''", ""),
    *[(plain, plain) for plain in ("$x", "${x}", "E#F", "E-", "!", "1", "é", "ls", "E*", "E=F", "{")],
]

#: What starts a here-document. `@here@` is the operator with its delimiter, and the body follows on the next line.
HERE_DOCUMENT_STARTS = _table(r"""
    cat @here@
    cat @here@
    cat@here@
    ls @here@
    ls @here@ a
    ls 3@here@
    cat >n.txt @here@
    cat @here@ >n.txt
    @here@ cat
    @here@
    cat @here@ | head
    cat @here@ && ls
    cat @here@; ls
    cat @here@ # c
    cat @here@ "a␤b"
    cat @here@ \␤a
    { cat; } @here@
    cat @here@ @here@
    cat @here@; cat @here@
    cat @here@ | cat @here@
""")

#: The same, where that line itself runs something, or runs the body.
ACTIVE_HERE_DOCUMENT_STARTS = _table(r"""
    cat @here@; @command@
    cat @here@;@command@
    cat @here@|@command@
    cat @here@ | @command@
    cat @here@ && @command@
    cat @here@ & @command@
    cat @here@ >/dev/null; @command@
    cat @here@ $(@command@)
    @here@ @command@
    git @here@ push
    env @here@ @command@
    @shell@ @here@
    @shell@ @stdin_options@ @here@
    cat @here@ | @shell@
    @source@ @here@
    xargs env @here@
""")

#: Lines of a body that do nothing. `@end@` is the text of the line that ends it.
BODY_LINES = ["a", "", "it's", '"', "(", "$x", "$", "a\\", "\\", "\\\\", "# c", "cat <<X", "\ta", "  a"]
BODY_LINES += [" @end@", "\t@end@", "@end@ ", "@end@x", "a @end@", "@end@;", "@end@\r", "'@end@'", "@end@\\", "@noise@"]
ACTIVE_BODY_LINES = _table(r"""
    @command@
    @command@
    @substitution@
    a @substitution@
    ␉@substitution@
    '@substitution@'
    # @substitution@
    \\@substitution@
    \@substitution@
    $x@substitution@
    ${x:-@substitution@}
    $((@substitution@))
    $\␤(@command@)
    E\␤OF␤@command@
""")
ACTIVE_BODY_LINES += ["  @substitution@"]
