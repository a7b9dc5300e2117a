"""No table, diff, log or error shows the value of a `repr=False` field."""

import logging
import traceback
import warnings

import equinox as eqx
import jax
import numpy as np
import pytest
from jaxtyping import PyTree

import jarp_eqx as jarp

FIELDS = {
    "static": lambda: jarp.static(repr=False),
    "auto": lambda: jarp.auto(repr=False),
    "equinox static": lambda: eqx.field(static=True, repr=False),
    "equinox leaf": lambda: eqx.field(repr=False),
}


def client(field):
    class Client(jarp.Module):
        token: object = field
        w: jax.Array = jarp.array(default=[1.0])

    return Client


def told(call, *args):
    """All that a call returns as text, raises, warns of or logs."""
    records, logger = [], logging.getLogger("jarp_eqx")
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            text = str(call(*args))
        except Exception as error:
            text = "".join(traceback.format_exception(error.with_traceback(None)))
        finally:
            logger.removeHandler(handler)
    return "\n".join([text, *records, *(str(warning.message) for warning in caught)])


CALLS = {
    "html": lambda a, b: a._repr_html_(),
    "describe": lambda a, b: jarp.tree.describe([a]).to_dict(),
    "diff": jarp.tree.diff,
    "stack": lambda a, b: jarp.tree.stack([a, b]),
    "where": lambda a, b: jarp.tree.where(True, a, b),
    "ravel": lambda a, b: jarp.ravel(a)[1].ravel(b),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_only_the_name_of_the_field_is_shown(field, call):
    cls = client(field())
    text = told(call, cls("sesame-1"), cls("sesame-2"))
    assert "token" in text
    assert "sesame" not in text


@pytest.mark.parametrize("call", ["describe", "diff", "stack"])
@pytest.mark.parametrize("field", ["static", "equinox leaf"])
def test_nor_are_the_keys_inside_it(field, call):
    cls = client(FIELDS[field]())
    text = told(CALLS[call], cls({"sesame": "a"}), cls({"sesame": "b"}))
    assert "token" in text
    assert "sesame" not in text


def test_nor_does_an_error_suggest_them():
    text = told(jarp.replace, client(FIELDS["static"]())({"sesame": 1}), {"token.s": 2})
    assert "nearest paths are 'token'" in text
    assert "sesame" not in text


def test_a_hidden_scalar():
    class Lock(jarp.Module):
        pin: jax.Array = jarp.array(repr=False, bounds=(0, 5000))

    for text in (
        told(jarp.tree.describe, Lock(4321.0)),
        told(Lock, 7654.0),
        told(Lock, np.array([7654 * 2**40])),
    ):
        assert "pin" in text
        assert not any(str(x) in text for x in (4321, 7654, 7654 * 2**40))


@pytest.mark.parametrize("hint", [int, dict[str, int], PyTree[jax.Array]])
def test_type_errors(hint):
    class Client(jarp.Module):
        token: hint = jarp.static(repr=False)

    for value in ("sesame", {"sesame": "sesame"}):
        text = told(Client, value)
        assert "TypeCheckError: Client.token" in text
        assert "sesame" not in text


def test_a_module_that_contains_itself_has_no_table_and_breaks_nothing():
    class Node(jarp.Module):
        others: list

    node = Node([])
    node.others.append(node)
    with pytest.raises(RecursionError, match="contains itself"):
        node._repr_html_()
    assert jax.jit(lambda x: x + 1)(1.0) == 2


@pytest.mark.parametrize("wrap", [str, lambda x: {x: 1}, lambda x: [(x,)]])
@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_the_log_of_retraces_and_the_error_of_a_compiled_function(field, wrap):
    cls = client(field())
    first, second = cls(wrap("sesame-1")), cls(wrap("sesame-2"))
    call = jarp.filter_jit(lambda client: client.w)
    compiled = call.lower(first).compile()
    with jarp.options(explain_retrace=True):
        texts = told(call, second), told(compiled, second)
    for text in texts:
        assert "client.token" in text
        assert "sesame" not in text


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
@pytest.mark.parametrize("marker", [jarp.static, None])
def test_a_field_that_is_declared_again_stays_hidden(base, marker):
    class Client(base):
        token: str = jarp.static(repr=False)

    class Local(Client):
        token: str = marker(default="none") if marker else "none"

    first, second = Local("sesame-1"), Local("sesame-2")
    for call in ("describe", "diff", "stack"):
        text = told(CALLS[call], first, second)
        assert "token" in text
        assert "sesame" not in text
    if marker or base is jarp.Module:  # otherwise no code of ours sees the class
        assert repr(first).endswith("Local()")


def test_a_second_base_hides_a_field_only_in_the_subclass():
    class Shown(jarp.Module):
        token: str = jarp.static()

    class Hidden(jarp.Module):
        token: str = jarp.static(repr=False)

    class Both(Shown, Hidden):
        pass

    assert "sesame" not in repr(Both("sesame"))
    assert "sesame" in repr(Shown("sesame"))
    assert "4321" not in told(Both, 4321)
