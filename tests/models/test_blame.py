import pytest

from repro_templates.models.context import NoStandInError, StandInContext, blamed, sides_of

MISFIT = RuntimeError("mat1 and mat2 shapes cannot be multiplied (77x2048 and 128x32)")
MISTAKE = TypeError("forward() got an unexpected keyword argument 'scale'")


@pytest.mark.parametrize(
    ("mode", "guessed", "error", "is_ours"),
    [
        ("tiny", False, MISFIT, True),
        ("tiny", False, IndexError("index 10 is out of range"), True),
        ("meta", False, RuntimeError("Tensor.item() cannot be called on meta tensors"), True),
        ("tiny", True, MISTAKE, True),
        ("tiny", False, MISTAKE, False),
        ("tiny", True, ImportError("cannot import name 'FluxPipeline'"), False),
        ("real", False, MISFIT, False),
    ],
)
def test_an_error_that_the_real_model_might_not_raise_is_blamed_on_the_stand_in(
    mode, guessed, error, is_ours
):
    context = StandInContext(mode, ["A model is stood in for."])
    context.guessed = guessed
    with pytest.raises(type(error)):
        raise error
    assert type(blamed(context, error)) is (NoStandInError if is_ours else type(error))


def test_an_error_before_any_stand_in_is_the_scripts():
    with pytest.raises(RuntimeError):
        raise MISFIT
    assert blamed(StandInContext("tiny", []), MISFIT) is MISFIT


def test_an_error_in_our_own_code_is_never_the_scripts():
    with pytest.raises(AttributeError) as raised:
        sides_of(None)
    assert isinstance(blamed(StandInContext("real", []), raised.value), NoStandInError)
