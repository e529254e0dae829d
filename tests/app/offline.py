"""Streamlit's command, for a server that reaches nothing and whose runs a test can hold up."""

import os
from functools import partial

from streamlit import net_util
from streamlit.web.cli import main

from lab.jobs import scheduler
from tests.app.calls import run_unless_held

# A look-up of this machine's addresses would go to outside hosts, so it ends the server instead.
net_util.get_internal_ip = net_util.get_external_ip = lambda: os._exit(1)
scheduler.Scheduler = partial(scheduler.Scheduler, run_unless_held)
if os.environ.get("FORGET_RESULTS"):  # or a run that was made before could not be held
    scheduler._CACHE_ENTRIES = 0
main(prog_name="streamlit")
