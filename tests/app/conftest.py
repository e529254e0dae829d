import pytest
from streamlit.components.v2.component_manager import BidiComponentManager

from lab.ui import session


@pytest.fixture(scope="module")
def no_workers():
    """A form alone runs nothing, so it need not warm a worker up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "Scheduler", lambda warm_up: None)
        # Each AppTest would read the metadata of every package, which takes most of its time.
        patch.setattr(
            BidiComponentManager, "discover_and_register_components", lambda *_, **__: None
        )
        session.visitors.clear()
        yield
        session.visitors.clear()
