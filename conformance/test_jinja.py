"""The template language, with Jinja as transformers sets it up as the reference."""

import itertools
import random
import re

from transformers.utils import chat_template_utils

VARIABLES = {
    "d": {"z": 1.0, "a": [1, None, "é<"], "items": {"type": "x"}, "pop": 2},
    "people": [{"name": "bo", "age": 30}, {"name": "Al", "age": 4, "pet": True}, {"name": "al", "age": 4}],
    "huge": 2**70,
}
MESSAGES = [{"role": "user", "content": "Hello"}]

NUMBERS = ["0", "1", "2", "7", "(-3)", "2.5", "(-0.5)", "3.0", "1e20", "true", "false"]
STRINGS = ["''", "'a'", "' a b,c '", "'Hé<l\\nLo\\r\\n\\nx'", "'12'", "'3.7'", "'%s'", "'{}-'"]
OTHERS = ["none", "missing", "huge", "[]", "[3, 1, 2]", "['b', 'A', 'a']", "(1, 'a')", "{}", "{1: 2}", "d", "people"]
VALUES = NUMBERS + STRINGS + OTHERS
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", ">=", "in", "not in", "and", "or"]

FILTERS = """
    abs; capitalize; count; default('x'); default('x', true); dictsort; dictsort(reverse=true); e; first; float;
    indent; indent(1, true); indent('> ', blank=true); int; int(7); int(base=16); items | list; join; join(', ');
    last; join('', 'name'); length; list; lower; map('string') | list; map(attribute='age') | list; max;
    max(attribute='age'); map(attribute='pet', default=0) | list; min; min(case_sensitive=true); reject | list;
    reject('odd') | list; replace('a', 'b'); reverse | list; round; round(1, 'ceil'); round(-1); safe + '<';
    select('>', 1) | list; select('in', 'ab') | list; selectattr('age', 'equalto', 4) | list;
    rejectattr('pet', 'defined') | list; sort; sort(true); sort(attribute='age,name'); string; sum; sum('age'); title;
    tojson; tojson(indent=2); tojson(ensure_ascii=true); trim; trim(' a'); unique | list;
    unique(attribute='name') | list; upper; wordcount; batch(2) | list; batch(2, 0) | list; format(1)
"""
TESTS = """
    boolean; callable; defined; divisibleby 2; eq 1; even; false; float; ge 2; in [1, 'a']; integer; iterable; lower;
    mapping; ne 'a'; none; number; odd; sameas true; sequence; string; true; undefined; upper
"""
LOOKUPS = """
    [0]; [-1]; [9]; [1:]; [::-1]; [:-1]; [-9:9:2]; ['z']; .z; .0; .a.2; ['pop']; ['items'] is defined;
    .title is defined; .strip(); .lstrip(' a'); .split(); .split(','); .split(none, 1); .rsplit(' ', 1);
    .splitlines(); .splitlines(true); .partition(' '); .rpartition('q'); .find('l'); .find('a', 2); .rfind(' ');
    .count('a'); .startswith(('a', 'H')); .startswith('b', 3); .endswith('2'); .title(); .upper(); .isdigit();
    .isalpha(); .islower(); .isspace(); .join('xy'); .replace('a', 'bb', 1); .format(1); .removeprefix('1');
    .get('z'); .get('q', 1); .keys() | list; .values() | list; .items() | list; .index(1); .copy()
"""

STATEMENTS = [
    "{% set x = 1 %}{% macro m() %}{{ x }}{% set x = 3 %}{{ x }}{% endmacro %}{% set x = 2 %}{{ m() }}{{ x }}",
    "{% macro m(a, b=a) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1) }}{{ m(1, 2, 3, z=4, c=5) }}",
    "{% macro m(a, b) %}{{ a }}{{ b }}{% endmacro %}{{ m(*[1, 2]) }}{{ m(**{'b': 3}) }}{{ m(1) | length }}",
    "{% for p in people %}{% macro m() %}{{ p.age }}{{ loop.index }}{% endmacro %}{{ m() }}"
    "{% endfor %}{{ p is defined }}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a }}{{ c }}{% endfor %}{% for a in 1, 2 %}{{ a }}{% endfor %}",
    "{% for p in people %}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.revindex }}"
    "{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for p in people if p.age < 9 %}{{ loop.changed(p.age) }}{{ loop.length }}{{ loop.first }}{% endfor %}",
    "{% set n = namespace(go=true) %}{% for i in range(5) if n.go %}{{ i }}{% set n.go = i < 2 %}{% endfor %}",
    "{% for x in d.a, [[4]] recursive %}"
    "<{{ loop(x) if x is sequence and x is not string else loop.depth }}>{% endfor %}",
    "{% for i in [] %}a{% else %}{% set y = 1 %}b{% endfor %}{{ y is defined }}",
    "{% for i in range(3) %}{% for j in range(3) %}{% if j > i %}{% break %}{% endif %}{{ j }}"
    "{% endfor %};{% endfor %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}{{ b is defined }}",
    "{% set t | upper | trim %} a{% set inner = 1 %} {% endset %}{{ t }}{{ inner is defined }}",
    "{% filter replace('a', 'b') | upper %}ac{% endfilter %}{% if false %}{{ 1 | novel }}{% endif %}",
    "{% set j = joiner('|') %}{% set c = cycler(1, 2) %}{% for i in 'abc' %}{{ j() }}{{ c.next() }}"
    "{{ c.current }}{% endfor %}",
    "{% set n = namespace(d, b=1) %}{% set n.b, n.c = 2, [n.z] %}{{ n.b }}{{ n['c'] }}{{ n is mapping }}{{ n.items }}",
    "{{ dict(z=1, a=2) }}{{ dict([('a', 1)], b=2) }}{{ {1: 'a', 1.0: 'b', none: 'c', true: 'd'} | tojson }}",
    "{{ 'yes' if people | selectattr('none') else 'no' }}{{ (1 if false) is defined }}{{ 1_000 }}"
    "{{ -2 ** 2 }}{{ -0.0 }}",
    "{{ '%05.1f %3d %r %%' % (2.55, 7, 'a') }}{{ '%(z)s' % d }}{{ '{1}{0:.2f}{x:03d}'.format(1, 'b', x=5) }}",
    "{% macro m() %}{{ caller(2) }}{% endmacro %}{% for i in 'ab' %}{% call(k, l=1) m() %}"
    "{{ i * k }}{{ l }}{% endcall %}{% endfor %}",
]


def each(text):
    return [part.strip() for part in text.split(";")]


def compare(probe, sources):
    """Returns how many of some templates Jinja renders, and those that zq renders otherwise."""
    wanted = {}
    for source in sources:
        try:
            wanted[source] = chat_template_utils.render_jinja_template([MESSAGES], chat_template=source, **VARIABLES)[
                0
            ][0]
        except Exception:
            continue
    case = {"request": {"messages": MESSAGES, "variables": VARIABLES}, "plain": True}
    outcomes = probe.chat([{"template": source, "bos": "<s>", "eos": "</s>", "cases": [case]} for source in wanted])
    results = [outcome.get("cases", [outcome])[0] for outcome in outcomes]
    return len(wanted), [
        (source, result.get("error") or result["prompt"], text)
        for (source, text), result in zip(wanted.items(), results, strict=True)
        if result.get("prompt") != text or "error" in result
        # Arithmetic beyond 64 bits is refused, as the manual says.
        if "beyond 64 bits" not in result.get("error", "")
    ]


def test_statements_and_scopes(probe):
    assert compare(probe, STATEMENTS) == (len(STATEMENTS), [])


def test_each_filter_test_and_lookup_on_each_kind_of_value(probe):
    endings = [f" | {name}" for name in each(FILTERS)] + [f" is {name}" for name in each(TESTS)] + each(LOOKUPS)
    # Jinja works out constants beforehand, and is more lenient then.
    count, faults = compare(
        probe, [f"{{% set v = {value} %}}{{{{ v{ending} }}}}" for value in VALUES for ending in endings]
    )
    print(f"\n{count} expressions")
    assert count > 2000
    assert not faults, "\n".join(map(str, faults))


def test_operators_and_their_precedence(probe):
    sources = [f"{a} {operator} {b}" for a, b in itertools.product(VALUES, repeat=2) for operator in OPERATORS]
    # Python would work for ever on a huge power, and the last digit of a float's depends on the C library.
    sources = [source for source in sources if not re.search(r"1e20 \*\*|\*\* (huge|2.5|\(-)", source)]
    chance = random.Random(1)
    sources = chance.sample(sources, 3000)
    for _ in range(500):
        parts = [(chance.choice(["", "-"]) + chance.choice("123"), chance.choice(OPERATORS)) for _ in range(3)]
        sources.append(chance.choice(["", "not "]) + " ".join(itertools.chain(*parts)) + " 2")
    count, faults = compare(probe, [f"{{{{ {source} }}}}" for source in sources])
    print(f"\n{count} expressions")
    assert count > 1000
    assert not faults, "\n".join(map(str, faults))
