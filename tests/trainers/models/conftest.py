from tests.support.saved_models import eager, own, saved  # noqa: F401
