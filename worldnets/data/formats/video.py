"""The frames of MP4 files, by their position."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from worldnets.data import arrays
from worldnets.data.recording import blame, require

if TYPE_CHECKING:
    import av

_DEPTH_CODES = 4095
_DEPTH = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Clip(NamedTuple):
    """An episode: the steps from `start` to `stop` of a table, and its `seconds` in `path`.

    Without `seconds`, it is the whole file.
    """

    start: int
    stop: int
    path: Path
    seconds: tuple[float, float] | None


class Camera(ExitStack):
    """Decodes clips. It seeks only where one does not go on from the frame before.

    Args:
        info: What LeRobot says about the camera's videos.
        timestamps: Of the table's steps, for a clip that has more frames than steps.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        fps: float,
        info: Mapping[str, Any],
        timestamps: arrays.Array,
    ) -> None:
        super().__init__()
        self._av = require("av", "lerobot")
        self._clips, self._fps, self._info, self._timestamps = clips, fps, info, timestamps
        self._starts = [clip.start for clip in clips]
        self._converter = self._av.video.reformatter.VideoReformatter()  # which keeps its tables
        self._clip: Clip | None = None
        self._position = self._count = 0  # of the next frame, and of all, within the clip

    def frame(self, step: int) -> np.ndarray:
        """`(H, W, 3)` RGB, or `(H, W, 1)` depth in metres."""
        clip = self._clips[bisect.bisect(self._starts, step) - 1]
        with blame(clip.path, "video"):
            try:
                return self._pixels(self._decode(clip, step - clip.start))
            except self._av.FFmpegError as error:
                raise ValueError(error.strerror) from error

    def _decode(self, clip: Clip, step: int) -> "av.VideoFrame":
        if clip is not self._clip or self._positions[step] < self._position:
            self._begin(clip)
        for frame in self._frames:
            if frame.is_corrupt or not self._is_on_time(frame, clip):
                break
            self._position += 1
            if self._position > self._positions[step]:
                return frame
        raise ValueError(f"frame {self._position} of an episode is absent or damaged")

    def _is_on_time(self, frame: "av.VideoFrame", clip: Clip) -> bool:
        if clip.seconds is None:
            return True
        begin, _ = clip.seconds
        return abs((frame.time - begin) * self._fps - self._position) <= 0.5

    def _begin(self, clip: Clip) -> None:
        before, was_finished, self._clip = self._clip, self._position == self._count, None
        if before is None or before.path != clip.path or clip.seconds is None:
            self._open(clip.path)
            before = None
        if clip.seconds is None:
            self._count, self._frames = self._stream.frames, self._container.decode(self._stream)
        else:
            begin, end = clip.seconds
            self._count = round((end - begin) * self._fps)
            ended = before.seconds[1] if before and before.seconds and was_finished else math.inf
            if abs(begin - ended) * self._fps > 0.5:
                self._frames = self._from(begin)
        self._clip, self._position, self._positions = clip, 0, self._match(clip)

    def _open(self, path: Path) -> None:
        self.close()
        file = self.enter_context(open(path, "rb"))  # noqa: SIM115 (this stack closes it)
        # With its format left open, a file could be a playlist that names others.
        self._container = self.enter_context(self._av.open(file, format="mp4"))
        self._stream = self._container.streams.video[0]
        if (decoder := self._stream.codec_context) is None:
            raise ValueError("av has no decoder for it")
        decoder.options = {"err_detect": "explode", "max_pixels": str(arrays.MAX_STEP_BYTES // 4)}
        arrays.check_size("A frame", (1, decoder.height, decoder.width), 4)

    def _from(self, seconds: float) -> Iterator["av.VideoFrame"]:
        earliest = seconds - 0.5 / self._fps
        self._container.seek(max(0, int(earliest / self._stream.time_base)), stream=self._stream)
        return (frame for frame in self._container.decode(self._stream) if frame.time >= earliest)

    def _match(self, clip: Clip) -> Sequence[int]:
        """The position of each step's frame. Timestamps may be off, so they are the last resort."""
        steps = clip.stop - clip.start
        if self._count in (steps, 0):  # a fragmented file does not count its frames
            return range(steps)
        positions = np.rint(self._timestamps[clip.start : clip.stop].ravel() * self._fps).astype(
            int
        )
        if (np.diff([-1, *positions, self._count]) < 1).any():
            raise ValueError(f"an episode has {self._count} frames for {steps} steps")
        return positions.tolist()

    def _pixels(self, frame: "av.VideoFrame") -> np.ndarray:
        is_depth = self._info.get("is_depth_map") or self._info.get("video.is_depth_map")
        if not (is_depth and frame.format.name.endswith("12le")):
            return self._converter.reformat(frame, format="rgb24").to_ndarray()
        plane = frame.planes[0]
        codes = np.frombuffer(plane, "<u2").reshape(frame.height, -1, 1)[:, : frame.width]
        settings = (self._info.get(f"video.{name}", usual) for name, usual in _DEPTH.items())
        near, far, shift, is_log = settings
        if is_log:
            metres = np.geomspace(near + shift, far + shift, _DEPTH_CODES + 1) - shift
        else:
            metres = np.linspace(near, far, _DEPTH_CODES + 1)
        return metres.astype(np.float32)[codes]
