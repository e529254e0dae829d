"""The boxes that take files. The tab keeps what they send, so that it outlives a reload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

import streamlit as st
from streamlit.runtime import forward_msg_queue
from streamlit.runtime.scriptrunner import get_script_run_ctx
from streamlit.typing import UploadedFile

from lab.errors import LabError
from lab.jobs.uploads import MODEL_SUFFIX, Upload, is_model
from lab.jobs.visitors import Query
from lab.report.text import markdown_literal
from lab.requests import Request
from lab.requests.export import DATA_SUFFIXES
from lab.ui import session
from lab.ui.notices import plain_errors

_FOLDER = "/"  # among a field's suffixes
_WITH_DATA = "If its weights are in a data file, give that too, with the model or after it."

# A browser asks where to send a file. Streamlit drops its unsent messages when a script starts,
# that answer among them, and the upload is then lost without a word. It has no setting for this.
_KEPT = "_LIFECYCLE_MSG_TYPES"
setattr(forward_msg_queue, _KEPT, {*getattr(forward_msg_queue, _KEPT, ()), "file_urls_response"})


@dataclass(frozen=True)
class Box:
    """One for `.onnx` alone takes a model's data files too."""

    name: str  # no other box of its page has it
    title: str
    help: str
    suffixes: Sequence[str]
    wanted: str  # the file that the page's settings name, if any
    settings_with: Callable[[str], Query]  # the page's settings, with another name in that place

    @property
    def takes_model(self) -> bool:
        return list(self.suffixes) == [MODEL_SUFFIX]

    @property
    def held(self) -> Upload | None:
        """What it holds, if that is what the settings name. A saved run names it with a folder."""
        upload = session.place().boxes.get(self.name)
        return upload if upload and upload.name == PureWindowsPath(self.wanted).name else None

    def path(self) -> str:
        """What a request calls its file. A file in any other box will not do."""
        uploads, held = session.place().uploads, self.held
        if not (uploads and held):
            raise _missing(self.wanted, f" under “{self.title}”")
        if self.takes_model and not is_model(held.name):
            raise LabError(f"{held.name} holds only weights. Add its .onnx under “{self.title}”.")
        return uploads.path(self.name)

    def data_path(self) -> str:
        """That of its model's data file, if there is exactly one. It may have been renamed."""
        uploads, held = session.place().uploads, self.held
        is_single = held and len(held.data_files) == 1
        return uploads.path(self.name, held.data_files[0]) if uploads and held and is_single else ""

    def draw(self) -> None:
        """The box, and under it the names of what it holds."""
        key = f"box {session.tab().page} {self.name}"
        is_folder = st.session_state.get(f"{key} is a folder", False)
        types = [suffix for suffix in self.suffixes if suffix != _FOLDER]
        about = self.help
        if self.takes_model:
            types, about = [*types, *DATA_SUFFIXES], f"{about} {_WITH_DATA}"
        # The key never changes with the content: a new one would drop an upload that is under way.
        uploader = f"{key} {is_folder}"
        with st.container(gap="xsmall"):
            sent = st.file_uploader(
                markdown_literal(self.title),
                type=None if is_folder else types,
                accept_multiple_files="directory" if is_folder else self.takes_model,
                key=uploader,
                help=markdown_literal(about),
                on_change=lambda: self._receive(st.session_state.get(uploader)),
            )
            self._receive(sent)  # in case a quick second click cut the callback off
            if _FOLDER in self.suffixes:
                st.toggle("A whole folder", key=f"{key} is a folder")
            if self.wanted:
                self._draw_names(key)

    def _draw_names(self, key: str) -> None:
        held = self.held
        icon, name = ("description", held.name) if held else ("error", self.wanted)
        text = f":material/{icon}: **{markdown_literal(name)}**"
        if held and held.data_files:
            text += f" with {markdown_literal(', '.join(held.data_files))}"
        with st.container(
            horizontal=True, vertical_alignment="center", wrap=False, key=f"held in {key}"
        ):
            st.markdown(text)
            st.button("Remove", f"{key} remove", on_click=self._put, args=(None,), type="tertiary")

    def _receive(self, value: object) -> None:
        """Take each file once. The browser goes on listing those that it sent before."""
        tab = session.tab()
        listed = value if isinstance(value, list) else [value]
        with plain_errors(), tab.visitor.lock:
            files = [f for f in listed if isinstance(f, UploadedFile)]
            if not (files := [file for file in files if file.file_id not in tab.received]):
                return
            tab.received.update(file.file_id for file in files)
            sent = [(file.name, file.getvalue()) for file in files]
            _release(files)
            try:
                held = tab.place.boxes.get(self.name)
                self._put(Upload.of_model(sent, held) if self.takes_model else Upload.of(sent))
            except OSError as error:
                raise LabError(f"The server cannot keep your upload: {error.strerror}.") from None

    def _put(self, upload: Upload | None) -> None:
        boxes = {name: each for name, each in session.place().boxes.items() if name != self.name}
        if upload:
            boxes[self.name] = upload
        session.go_to(self.settings_with(upload.name if upload else ""), boxes)


def require(path: str) -> str:
    """Refuse a path that is not one of the page's uploads."""
    uploads = session.place().uploads
    if not uploads or path not in uploads.paths():
        raise _missing(path)
    return path


def refuse_code(request: Request) -> None:
    """A request from an upload or an address must not name a file to execute."""
    if request.runs_code:
        raise LabError(
            "This request runs a Python file, which the app never does for an upload or a link. "
            "If you trust that file, use `numerics-lab run`."
        )


def _missing(name: str, where: str = "") -> LabError:
    return LabError(
        f"Please upload {name!r}{where}: it is not one of your uploads. A page opens only files "
        "that you upload in this browser. An hour after you leave, they are deleted and must be "
        "given again."
    )


def _release(files: Sequence[UploadedFile]) -> None:
    """Streamlit would hold their bytes until the session ends."""
    if context := get_script_run_ctx():
        for file in files:
            context.uploaded_file_mgr.remove_file(context.session_id, file.file_id)  # type: ignore[attr-defined]
