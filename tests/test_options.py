import threading

import pytest
from support import run_python

import jarp_eqx as jarp
from jarp_eqx._options import option


def test_blocks_nest_and_restore_after_an_error():
    with jarp.options(typecheck=False):
        with pytest.raises(KeyError), jarp.options(fallback="raise"):
            raise KeyError((option("typecheck"), option("fallback")))
        assert (option("typecheck"), option("fallback")) == (False, "warn")
    assert option("typecheck") is True


def test_set_options_reaches_other_threads_and_a_block_does_not():
    seen = []
    thread = threading.Thread(
        target=lambda: seen.extend([option("fallback"), option("typecheck")])
    )
    jarp.set_options(fallback="silent")
    try:
        with jarp.options(typecheck=False):
            thread.start()
            thread.join()
    finally:
        jarp.set_options(fallback="warn")
    assert seen == ["silent", True]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"typechek": False}, TypeError, "typecheck, fallback, explain_retrace"),
        ({"fallback": "loud"}, ValueError, "'warn', 'silent', 'raise'"),
        ({"typecheck": 0}, ValueError, "True, False"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(changes, error, message):
    with pytest.raises(error, match=message):
        jarp.set_options(explain_retrace=True, **changes)
    with pytest.raises(error, match=message), jarp.options(**changes):
        pass
    assert option("explain_retrace") is False


def test_environment_ignores_letter_case():
    result = run_python(
        "from jarp_eqx._options import option as o\n"
        "print(o('typecheck'), o('fallback'), o('explain_retrace'))",
        JARP_TYPECHECK="0",
        JARP_FALLBACK="Raise",
        JARP_EXPLAIN_RETRACE="TRUE",
    )
    assert result.stdout.split() == ["False", "raise", "True"]


def test_bad_environment_value_lists_the_valid_ones():
    result = run_python("import jarp_eqx", check=False, JARP_FALLBACK="loud")
    assert "JARP_FALLBACK='loud' is not valid; use warn, silent, raise" in result.stderr
