"""Numerics Lab in the browser. Start it with `streamlit run app.py`."""

import streamlit as st

from lab.ui.site import PAGES, SAVED_RUN


def main() -> None:
    """Show the page that the address names."""
    # A Material icon here would be fetched from the internet.
    st.set_page_config(page_icon="🔬", layout="wide", initial_sidebar_state=290)
    home = st.Page("pages/home.py", title="Numerics Lab", default=True)
    others = [
        st.Page(page.script, title=page.title, help=page.question)
        for page in (*PAGES.values(), SAVED_RUN)
    ]
    st.navigation([home, *others], position="top").run()


# A plain script would lose a fresh server's first deep link to the old handling of `pages/`.
app = st.App(main)

if __name__ == "__main__":
    main()
