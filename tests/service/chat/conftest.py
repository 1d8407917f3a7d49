import openai
import pytest

from mixtune_trainers.serving import replica
from tests.service.chat.site import ChatSite


@pytest.fixture(autouse=True, scope="package")
def _hurried():
    with pytest.MonkeyPatch.context() as patch:
        for name, seconds in {"_WATCH_SECONDS": 0.05, "_PAUSE_SECONDS": 0.1, "_TELLING_SECONDS": 0.8}.items():
            patch.setattr(replica, name, seconds)
        patch.setattr("mixtune_service.chat.relay._PAUSE_SECONDS", 0.05)
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model):
    site = ChatSite(tmp_path_factory.mktemp("chat"), tiny_model)
    yield site
    site.close()


@pytest.fixture(scope="module")
def sdk(site):
    key = site.key("default")["Authorization"].removeprefix("Bearer ")
    with site.listening() as url, openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        yield client
