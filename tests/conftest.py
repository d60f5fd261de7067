import functools
import gc
import importlib.util
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import kit
from tests.hub import serving
from tests.results import every_result
from tests.tiny import tiny_model, tiny_tokenizer

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"
# `make test` installs all of these. A rented GPU often has little more than PyTorch, Triton and
# transformers.
EXTRAS = (
    "IPython",
    "anywidget",
    "bitsandbytes",
    "datasets",
    "gguf",
    "ipywidgets",
    "lm_eval",
    "nbformat",
    "playwright",
    "traitlets",
)
MISSING = [name for name in EXTRAS if importlib.util.find_spec(name) is None]


def skip_if_it_needs_a_missing_package(report):
    for name in MISSING if report.failed else ():
        if re.search(
            rf"ModuleNotFoundError: .*{name}|needs the {name} package", report.longreprtext
        ):
            report.outcome, report.longrepr = (
                "skipped",
                (report.fspath, 0, f"{name} is not installed"),
            )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_it_needs_a_missing_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_it_needs_a_missing_package((yield))


def pytest_collection_finish():
    """Otherwise each full collection of garbage walks the million objects that imports made."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Otherwise Triton's bindings report the frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    if request.param == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("triton is not installed")
    return request.param


@pytest.fixture(scope="session")
def real_model():
    """Load a published model in fp32, once. Tests leave it as they found it."""
    return functools.cache(lambda name: kit.load(name, dtype="float32"))


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    pytest.importorskip("triton")
    pytest.importorskip("anywidget")
    return dict(every_result(tmp_path_factory.mktemp("results")))


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama checkpoint with its tokenizer."""
    tiny_model(max_position_embeddings=256).save_pretrained(tmp_path)
    tiny_tokenizer(pad_token="<pad>").save_pretrained(tmp_path)
    return tmp_path


def beside_the_checkout(name):
    if not (SHARED / name).is_dir():
        pytest.skip(
            f"the {name} fixtures hold other people's files, and are not in this repository"
        )
    return SHARED / name


@pytest.fixture(scope="session")
def published_configs():
    return beside_the_checkout("configs")


@pytest.fixture(scope="session")
def chatglm_fixtures():
    return beside_the_checkout("chatglm")


@pytest.fixture
def hub(tmp_path_factory):
    """A stand-in for the Hub, with a cache of its own."""
    with serving(tmp_path_factory.mktemp("cache")) as hub:
        yield hub
