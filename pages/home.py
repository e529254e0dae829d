"""What the lab is for, and a way into each page and example."""

import streamlit as st

from lab.report.text import markdown_literal
from lab.requests import Request
from lab.ui.running import warm_up
from lab.ui.site import PAGES

st.title("Is it rounding, or a bug?", anchor=False)
st.markdown(
    "You fold, fuse, quantise, port or export a network, and the numbers move. Numerics Lab works "
    "out how far **rounding** could move each element in your arithmetic. What goes beyond that "
    "is a **mismatch**: the lab says where it entered, names its likely cause, and shows whether "
    "it matters in training. There is no tolerance to guess."
)

with st.grid(4):
    for page in PAGES.values():
        with st.container(border=True, gap="xxsmall", height="stretch"):
            st.page_link(page.script, label=f"**{page.title}**", icon=page.icon, help="")
            st.caption(page.question)

lists = {"Tests from MindSpore and PaddlePaddle, reproduced": True, "More to try": False}
for column, (title, upstream) in zip(st.columns((2, 3)), lists.items(), strict=True):
    column.subheader(title, anchor=False)
    links = column.container(gap=None)
    for kind, page in PAGES.items():
        for name, preset in Request.kinds[kind].presets.items():
            if preset.upstream == upstream:
                links.page_link(
                    page.script,
                    label=markdown_literal(preset.title),
                    icon=page.icon,
                    help=markdown_literal(preset.about),
                    query_params={"preset": name},
                )

warm_up("conv_bn_fold")
