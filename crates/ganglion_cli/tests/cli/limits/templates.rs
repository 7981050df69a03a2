//! Chat templates that would take all the time, the memory or the stack that there is.

use crate::support::{Outcome, Sandbox};

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("chat.json", r#"[{"role": "user", "content": "Hi"}]"#);
    sandbox
}

fn render(sandbox: &Sandbox, template: &str) -> Outcome {
    sandbox.write("llama/chat_template.jinja", template);
    sandbox.capped("tokenize llama --messages chat.json --json")
}

#[track_caller]
fn assert_refused<T: AsRef<str>>(templates: impl IntoIterator<Item = T>, words: &str) {
    let sandbox = sandbox();
    for template in templates {
        let (template, outcome) = (template.as_ref(), render(&sandbox, template.as_ref()));
        let is_named =
            outcome.stderr.contains("chat_template.jinja") && outcome.stderr.contains(words);
        assert!(outcome.code == Some(1) && is_named, "{template:.200} gave {outcome:?}");
    }
}

/// Templates whose syntax trees have about `depth` levels.
fn chains(depth: usize) -> impl Iterator<Item = String> {
    let prefixes = ["not ", "- "].map(|it| it.repeat(depth) + "1");
    let suffixes =
        ["+1", "|e", ".b", " if 1", "()"].map(|it| "1 ".to_owned() + &it.repeat(depth / 2));
    prefixes
        .into_iter()
        .chain(suffixes)
        .map(|it| format!("{{% if false %}}{{{{ {it} }}}}{{% endif %}}"))
}

fn branches(count: usize, inside: &str) -> String {
    format!("{{% if a %}}{}{inside}{{% endif %}}", "{% elif a %}".repeat(count))
}

/// Assigns `value` to `ns.x` again and again.
fn grow(value: &str) -> String {
    let start = "{% set ns = namespace(x=['x']) %}{% for _ in range(99999) %}";
    format!("{start}{{% set ns.x = {value} %}}{{% endfor %}}")
}

#[test]
fn the_source() {
    assert_refused(["x".repeat(300_000)], "over 256 KiB");
    assert_refused([format!("{{{{ a.{} }}}}", "b".repeat(257))], "more than 256 bytes in a name");
    assert_refused(chains(20_000), "more than 512 words and signs");
    assert_refused([format!("{{% for {}", "(".repeat(20_000))], "more than 512");
    assert_refused([branches(10_000, "")], "more than 128 `elif`");
    assert_refused(["{% if a %}".repeat(10_000)], "more than 32 blocks");
    assert_refused([format!("{{{{ {}", "[".repeat(99))], "more than 32 blocks and brackets");
}

#[test]
fn a_chain_is_found_behind_whatever_looks_like_a_tag_and_is_not() {
    let decoys =
        ["{# {{ ' #}", "{%- raw %}{{ '{% endraw -%}", "{{ '\\'}}' }}", "{{ {1: {1: 1}} }}", "{é"];
    assert_refused(
        decoys.map(|it| it.to_owned() + &chains(20_000).next().unwrap()),
        "more than 512",
    );
}

#[test]
fn a_bracket_that_closes_where_a_name_should_be_is_only_a_syntax_error() {
    let lists = ["(a.),", "(a|),", "(a is),", "(a is not),", "(a*),", "(-),"];
    assert_refused(lists.map(|it| format!("{{{{ [{}] }}}}", it.repeat(20_000))), "syntax error");
}

#[test]
fn a_source_at_every_limit_together_fits_the_stack() {
    let sandbox = sandbox();
    let table = format!("{{{{ [{}]|length }}}}", "1 + 1, ".repeat(2000));
    let brackets = |open: &str, prefixes: String| {
        branches(128, &format!("{{{{ {}{prefixes}a{} }}}}", open.repeat(31), "]".repeat(31)))
    };
    // A product is put in brackets of its own to be measured.
    let brackets = [brackets("[", "not ".repeat(440)), brackets("[a * ", "- ".repeat(380))];
    let blocks =
        |chain| "{% if a %}".repeat(29) + &branches(128, chain) + &"{% endif %}".repeat(29);
    let chains: Vec<_> = chains(500).collect();
    for nested in chains.iter().map(|it| blocks(it)).chain(brackets) {
        assert_eq!(render(&sandbox, &(nested + &table)).json()["text"], "2000");
    }
}

#[test]
fn steps_and_memory() {
    let expressions = [
        "'x' * 90000000",
        "[0] * 90000000",
        "([0] * 90000000)|tojson",
        "([0] * 90000000).index(1)",
        "''.join([''] * 90000000)",
        "''.join(['x' * 999999] * 9999)",
        "range(9999)|tojson(indent='x' * 999999)",
        "('a' * 2000000).strip('b' * 2000000 + 'a')",
        "('a' * 4000000).split('a')",
        "('\\n' * 4000000).splitlines()",
        "('a' * 99999).replace('a', 'b' * 99999)",
        "'{:999999999}'.format(1)",
        "('{0}' * 9999).format('x' * 999999)",
        "'x'.center(999999999)",
    ];
    let loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let growths = ["ns.x + ns.x", "[ns.x, ns.x]", "ns.x[::1]", "[ns.x[0] * 2]"].map(grow);
    let templates = expressions.map(|it| format!("{{{{ {it} }}}}")).into_iter().chain(growths);
    assert_refused(templates.chain([loops.into()]), "ran out of fuel");
    assert_refused(["{{ range(10 ** 12)|list }}"], "too many elements");
    assert_refused(["{{ strftime_now('%255Y' * 99999) }}"], "over 256 bytes");
    assert_refused(["{{ 'x' * 600000 }}"], "wrote more than this chat's limit");
}

#[test]
fn a_value_is_paid_for_whatever_takes_it() {
    let uses = [
        "HUGE ~ ''",
        "[0] * 90000000 ~ ''",
        "'' ~ 9000 * [0] * 9000",
        "HUGE == HUGE",
        "HUGE in 'a'",
        "HUGE not in 'a'",
        "HUGE|upper",
        "HUGE|default(1)|pprint",
        "'a' is startingwith(HUGE)",
        "[1, 2]|join(0 or HUGE or 0)",
        "{HUGE: 1}",
        "{}[HUGE]",
        "raise_exception(HUGE)",
        "1if[0]*90000000~''else 0",
        "['x' * 999999] * 999 ~ ''",
        "range(9999)|map('default', range(9999)|list, true)|batch(1)|list * 9999 ~ ''",
    ];
    let huge = "([[0] * 9999] * 9999)";
    let uses = uses.map(|it| format!("{{{{ {} }}}}", it.replace("HUGE", huge)));
    let statements = [
        "{% macro f(a, n) %}{{ f([a, a], n - 1) if n else a ~ '' }}{% endmacro %}{{ f(0, 40) }}",
        "{% macro f(a, n) %}{{ f(a + a, n - 1) if n else a ~ '' }}{% endmacro %}{{ f([0], 40) }}",
        "{% macro f(a=[0] * 90000000 ~ '') %}{% endmacro %}{{ f() }}",
        "{% with a = [0] * 90000000 %}{% if a ~ '' %}{% endif %}{% endwith %}",
        "{% for a in [[0] * 9999] * 9999 if a == a ~ '' %}{% endfor %}",
        "{% filter replace('a', [0] * 90000000) %}a{% endfilter %}",
        "{% set n = namespace() %}{% set a = [n] * 9999 %}{% set n.x = [0] * 9999 %}{{ a ~ '' }}",
        "{% set a, b = [range(20000)|list], [range(20000)|list] %}\
         {% for _ in range(99999) if a == b %}{% endfor %}",
    ];
    assert_refused(uses.into_iter().chain(statements.map(String::from)), "ran out of fuel");
}

#[test]
fn recursion() {
    assert_refused(["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"], "recursion limit");
    assert_refused(["[ns.x]", "{'x': ns.x}"].map(grow), "more than 128 deep");
    let deeper = format!("{}a{}", "[".repeat(25), "]".repeat(25));
    let calls = format!("{{% macro f(a) %}}{{{{ f({deeper}) }}}}{{% endmacro %}}{{{{ f(0) }}}}");
    assert_refused([calls], "more than 128 deep");
}

#[test]
fn depth_that_a_value_does_not_show() {
    let far_end = "{% set first = namespace() %}{% set ns = namespace(last=first) %}\
        {% for _ in range(99999) %}{% set last, next = ns.last, namespace() %}LINK\
        {% set ns.last = next %}{% endfor %}";
    let links = ["{% set last.next = next %}", "{% set last.next | d(next, true) %}{% endset %}"];
    let in_a_loop = "{% set ns = namespace(x=0) %}{% for _ in range(99999) %}\
        {% for _ in [ns.x, 0, 0] %}{% set ns.x = loop %}{% endfor %}{% endfor %}";
    let held = ["ns", "[ns]", "namespace(x=ns.x)"].map(grow).into_iter().chain([in_a_loop.into()]);
    let linked = links.map(|link| far_end.replace("LINK", link));
    assert_refused(held.chain(linked), "cannot be given a namespace or `loop`");
    assert_refused(["{% for _ in 'a' %}{{ loop.changed([loop]) }}{% endfor %}"], "hold `loop`");
    assert_refused([grow("joiner(ns.x)")], "not a string");
    assert_refused([grow("{}|chain(ns.x)")], "unknown filter");
    // These leave out what they were made from, and so must not keep it.
    let sandbox = sandbox();
    sandbox.edit("chat.json", "}", &format!(r#", "name": "{}"}}"#, "x".repeat(10_000)));
    for view in ["[[]]|map('zip', [ns.x])|list", "[{'a': ns.x}]|map('reverse')|list"] {
        render(&sandbox, &grow(view)).assert_refused(1, &["ran out of fuel"]);
    }
}

#[test]
fn an_argument_is_paid_for_each_time_that_it_is_read() {
    let uses = [
        "ITEMS|map('replace', long, '')|list",
        "ITEMS|map('map', 'replace', long, '')|list",
        "ITEMS|map(attribute=path)|list",
        "ITEMS|select('in', long)|list",
        "ITEMS|reject('in', long)|list",
        "ITEMS|selectattr(path)|list",
        "ITEMS|rejectattr(path)|list",
        "ITEMS|groupby(path)",
        "ITEMS|sort(attribute=path)",
        "ITEMS|unique(attribute=path)",
        "ITEMS|min(attribute=path)",
        "ITEMS|max(attribute=path)",
        "ITEMS|sum(attribute=path)",
        "ITEMS|join(attribute=path)",
    ];
    let uses = uses.map(|it| format!("{{{{ {} }}}}", it.replace("ITEMS", "(['a'] * 9999)")));
    let written = format!("'a'|replace('{}', '')", "xy".repeat(120_000));
    let loops = ["'a'|replace(long, '')", "'a'.find(long)", "{'a': 0, 'b': 0}[long]", &written]
        .map(|it| format!("{{% for _ in range(9999) if {it} %}}{{% endfor %}}"));
    let start = "{% set long, path = 'xy' * 200000, '0.' * 200000 ~ '0' %}";
    assert_refused(uses.into_iter().chain(loops).map(|it| start.to_owned() + &it), "out of fuel");
}

#[test]
fn a_prompt_that_would_buy_more_memory_than_there_is_gets_an_answer_or_a_refusal() {
    let sandbox = sandbox();
    sandbox.write("long.txt", "word ".repeat(180_000));
    sandbox.write("llama/chat_template.jinja", "{{ ('x' * 99000000) | length }}");
    sandbox.capped("run llama --prompt-file long.txt").assert_refused(1, &["tokens", "holds 1024"]);
    sandbox.write("llama/chat_template.jinja", "{{ ('x' * 3000000) | length }}");
    sandbox.capped("run llama -p Hi").assert_refused(1, &["template", "KiB of memory"]);
}

#[test]
fn a_long_message_does_not_buy_a_template_much_memory() {
    let sandbox = sandbox();
    sandbox.edit("chat.json", "Hi", &"word ".repeat(20_000));
    render(&sandbox, "{{ 'x' * 90000000 }}").assert_refused(1, &["this chat's limit", "steps"]);
}
