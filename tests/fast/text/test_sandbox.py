"""The sandbox's short ways give what Jinja's own checks give."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from serve_app.core.errors import InvalidRequest
from serve_app.gateway.text.chat.sandbox import compile_template

MESSAGES = [{"role": "user", "content": " a b ", "items": 1, "pop": 2, "_own": 3}] * 2


@pytest.mark.parametrize(
    "expression",
    [
        *("m.role", "m.absent", "m.absent.deeper", "m._own", "m.items()|list", "m.get('x', 1)", "m.pop"),
        *(
            "m.pop('role')",
            "m.update(a=1)",
            "m.__class__",
            "m.content.strip().split(' ')",
            "m.content.__len__",
        ),
        *("'{0.__class__}'.format(m)", "ns.write(m)", "ns.seen", "ns.absent", "ns.__class__", "ns._hidden"),
        *("loop.index0", "loop.previtem", "loop._iterator", "twice(m.role, end='!')", "m.content.split(1)"),
    ],
)
def test_a_template_sees_and_is_refused_the_same(expression):
    source = (
        "{% macro twice(text, end) %}{{ text * 2 }}{{ end }}{% endmacro %}"
        "{% set ns = namespace(seen=1, _hidden=2, write='{0.__class__}'.format) %}"
        "{% for m in messages %}{% set n = 1 %}{{ EXPRESSION }}{% endfor %}"
    ).replace("EXPRESSION", expression)
    render = compile_template(source, {})
    try:
        expected = ImmutableSandboxedEnvironment().from_string(source).render(messages=MESSAGES)
    except Exception:
        with pytest.raises(InvalidRequest):
            render(MESSAGES, None, True, {})
    else:
        assert render(MESSAGES, None, True, {}) == expected
