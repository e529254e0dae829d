"""Numerics Lab in the browser. Start it with `streamlit run app.py`."""

import streamlit as st
from starlette.middleware import Middleware

from lab.ui import session
from lab.ui.frame import frame
from lab.ui.guard import refuse_other_sites
from lab.ui.site import menu


def main() -> None:
    """Show the page that the address names."""
    # A Material icon here would be fetched from the internet.
    st.set_page_config(page_icon="🔬", layout="wide", initial_sidebar_state=290)
    home = st.Page("pages/home.py", title="Numerics Lab", default=True)
    sections = {
        job: [st.Page(page.script, title=page.title, help=page.question) for page in pages]
        for job, pages in menu().items()
    }
    page = st.navigation({"": [home], **sections}, position="top")
    session.arrive(page.url_path)
    frame()
    page.run()


# A plain script would lose a fresh server's first deep link to the old handling of `pages/`.
app = st.App(main, middleware=[Middleware(refuse_other_sites), Middleware(session.give_cookie)])

if __name__ == "__main__":
    main()
