import pytest

from tests.app.browser import launch


@pytest.fixture(scope="module")
def browser(chromium):
    with launch(chromium) as browser:
        yield browser
