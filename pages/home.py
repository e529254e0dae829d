"""What the lab is for, and a way into each page and example."""

import streamlit as st

from lab.report.text import markdown_literal
from lab.requests import Request
from lab.ui.running import link_other_runs
from lab.ui.site import PAGES, SECTIONS

st.title("Is it rounding, or a bug?", anchor=False)
link_other_runs()
st.markdown(
    "You fold, fuse, quantise, port or export a network, and the numbers move. Numerics Lab works "
    "out how far **rounding** could move each element in your arithmetic. What goes beyond that "
    "is a **mismatch**: the lab says where it entered, names its likely cause, and shows whether "
    "it matters in training. There is no tolerance to guess."
)


def link_examples(kind: str, upstream: bool) -> None:
    """One click for each preset of a page."""
    for name, preset in Request.kinds[kind].presets.items():
        if preset.upstream == upstream:
            st.page_link(
                PAGES[kind].script,
                label=markdown_literal(preset.title),
                icon=PAGES[kind].icon if upstream else ":material/chevron_right:",
                help=markdown_literal(preset.about),
                query_params={"preset": name},
            )


with st.grid(4, min_column_width=260):
    for kind, page in sorted(PAGES.items(), key=lambda item: SECTIONS.index(item[1].section)):
        with st.container(border=True, gap="xxsmall", height="stretch"):
            st.page_link(page.script, label=f":primary[**{page.title}**]", icon=page.icon, help="")
            st.caption(page.question)
            link_examples(kind, upstream=False)

st.subheader("Tests from MindSpore and PaddlePaddle, reproduced", anchor=False)
with st.grid(4, min_column_width=260, gap="xxsmall"):
    for kind in PAGES:
        link_examples(kind, upstream=True)
