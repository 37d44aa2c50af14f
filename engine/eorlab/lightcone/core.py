"""A cube of brightness temperature with its grid, redshifts and cosmology."""

import hashlib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from eorlab.cosmology import ASSUMED_COSMOLOGY, REST_FREQUENCY_MHZ, Cosmology, compute_frequency
from eorlab.errors import EorlabError
from eorlab.lightcone import diagnostics
from eorlab.lightcone.checks import (
    normalise_rest_frequency,
    select_channels,
    validate_cell_size,
    validate_cube,
    validate_redshifts,
)
from eorlab.lightcone.flags import find_flagged_channels
from eorlab.lightcone.html_repr import render_html_summary
from eorlab.lightcone.neutral_fraction import interpolate_neutral_fraction
from eorlab.lightcone.observation_record import ObservationRecord

# The maximum offset of a channel from an even grid, as a fraction of a cell, for the spacing to count as even.
EVEN_SPACING_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Lightcone:
    """Brightness temperature in mK on axes (x, y, line of sight), in order of increasing redshift.

    A channel that is all NaN or empty is `flagged`: every analysis excludes it or raises `EorlabError`.

    Parameters
    ----------
    brightness_temp
        In mK, or an astropy quantity. It is copied as float32, and reversed if the redshifts decrease.
    cell_size_mpc
        The comoving side of a pixel on the sky. A channel's depth follows from the redshifts.
    redshifts
        The redshift of each channel.
    cosmology
        By default Planck 2018, marked as assumed.
    name
        The label used in messages and plots.
    metadata
        JSON-like values, which are saved with the lightcone.
    notes
        Messages about what the file reader assumed or excluded.
    rest_frequency_mhz
        The rest frequency of the line, by default 21 cm. It relates `redshifts` to `frequencies_mhz`.

    Examples
    --------
    >>> eorlab.Lightcone(np.ones((4, 4, 3)), 2.0, np.array([7.0, 7.1, 7.2]))
    <Lightcone 'lightcone': 4 × 4 × 3 cells of 2 Mpc, z = 7 to 7.2>
    """

    brightness_temp: np.ndarray
    cell_size_mpc: float
    redshifts: np.ndarray
    _: KW_ONLY
    cosmology: Cosmology = ASSUMED_COSMOLOGY
    name: str = "lightcone"
    metadata: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    rest_frequency_mhz: float = REST_FREQUENCY_MHZ

    def __post_init__(self) -> None:
        cube = validate_cube(self.brightness_temp)
        redshifts = validate_redshifts(self.redshifts, cube.shape[2])
        if redshifts[0] > redshifts[-1]:
            cube, redshifts = cube[..., ::-1], redshifts[::-1]
        # Private read-only copies keep the cached properties valid if the caller modifies its arrays.
        is_frozen = cube.flags.owndata and not cube.flags.writeable
        with np.errstate(over="ignore"):
            cube, redshifts = np.array(cube, np.float32, order="C", copy=None if is_frozen else True), redshifts.copy()
        cube.flags.writeable = redshifts.flags.writeable = False
        object.__setattr__(self, "brightness_temp", cube)
        object.__setattr__(self, "redshifts", redshifts)
        object.__setattr__(self, "cell_size_mpc", validate_cell_size(self.cell_size_mpc))
        object.__setattr__(self, "rest_frequency_mhz", normalise_rest_frequency(self.rest_frequency_mhz))

    @classmethod
    def from_box(
        cls,
        cube: ArrayLike,
        cell_size_mpc: float,
        redshift: float,
        *,
        depth_mpc: float | None = None,
        cosmology: Cosmology = ASSUMED_COSMOLOGY,
        **details: Any,
    ) -> Self:
        """Create a lightcone from a coeval box.

        Parameters
        ----------
        cube
            In mK, on axes (x, y, line of sight).
        cell_size_mpc
            The comoving side of a pixel on the sky.
        redshift
            The redshift at the centre of the cube.
        depth_mpc
            The comoving spacing of the channels. By default, cells are cubic.
        cosmology, **details
            As for `Lightcone`.

        Examples
        --------
        >>> eorlab.Lightcone.from_box(np.ones((4, 4, 4)), 2.0, 8.0)
        <Lightcone 'lightcone': 4 × 4 × 4 cells of 2 Mpc, z = 7.99 to 8.01>
        """
        cube = validate_cube(cube)
        depth = validate_cell_size(cell_size_mpc if depth_mpc is None else depth_mpc)
        redshifts = cosmology.redshifts_around(redshift, cube.shape[2], depth)
        return cls(cube, cell_size_mpc, redshifts, cosmology=cosmology, **details)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced.

        Parameters
        ----------
        **changes
            New values for any parameters of `Lightcone`.

        Examples
        --------
        >>> eorlab.demo().replace(name="mine").name
        'mine'
        """
        return replace(self, **changes)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of cells along x, y and the line of sight."""
        nx, ny, channel_count = self.brightness_temp.shape
        return nx, ny, channel_count

    @property
    def frequencies_mhz(self) -> np.ndarray:
        """Each channel's observed frequency, which decreases along the line of sight."""
        return compute_frequency(self.redshifts, self.rest_frequency_mhz)

    @property
    def is_21cm_line(self) -> bool:
        """Whether `rest_frequency_mhz` is that of the 21-cm line."""
        return self.rest_frequency_mhz == REST_FREQUENCY_MHZ

    def check_21cm_line(self, analysis: str) -> None:
        """Raise `EorlabError` unless `rest_frequency_mhz` is that of the 21-cm line.

        Parameters
        ----------
        analysis
            The name of the analysis, capitalised for the start of the error message.

        Examples
        --------
        >>> eorlab.demo().check_21cm_line("Inference")
        """
        if not self.is_21cm_line:
            raise EorlabError(
                f"{analysis} models only the 21-cm line, and {self.name} has a rest frequency of "
                f"{self.rest_frequency_mhz:.7g} MHz. If it is a 21-cm cube, load it with "
                f"`rest_frequency_mhz={REST_FREQUENCY_MHZ:.3f}`."
            )

    @cached_property
    def distances_mpc(self) -> np.ndarray:
        """Comoving distance to each channel."""
        return self.cosmology.distance(self.redshifts)

    @property
    def cell_sizes_mpc(self) -> tuple[float, float, float]:
        """The comoving cell size along x, y and the line of sight. The last is the mean channel spacing."""
        depth = (self.distances_mpc[-1] - self.distances_mpc[0]) / (self.shape[2] - 1)
        return self.cell_size_mpc, self.cell_size_mpc, float(depth)

    @property
    def sides_mpc(self) -> tuple[float, float, float]:
        """The comoving lengths along x, y and the line of sight."""
        x, y, depth = (cells * size for cells, size in zip(self.shape, self.cell_sizes_mpc, strict=True))
        return x, y, depth

    @property
    def central_redshift(self) -> float:
        """The redshift at the midpoint in comoving distance."""
        return float(self.cosmology.redshift_at(self.distances_mpc[[0, -1]].mean()))

    @property
    def is_even_in_distance(self) -> bool:
        """Whether the channels are evenly spaced in comoving distance, to 1% of a cell."""
        even_distances = np.linspace(self.distances_mpc[0], self.distances_mpc[-1], self.shape[2])
        return bool(abs(self.distances_mpc - even_distances).max() <= EVEN_SPACING_TOLERANCE * self.cell_sizes_mpc[2])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the values and the grid, for testing two lightcones for equality."""
        digest = hashlib.sha256(self.brightness_temp.data)
        digest.update(np.r_[self.shape, self.cell_size_mpc, self.redshifts].tobytes())
        if not self.is_21cm_line:
            digest.update(np.float64(self.rest_frequency_mhz).tobytes())
        return digest.hexdigest()[:16]

    def between(self, z_min: float, z_max: float) -> Self:
        """Select the channels with z_min ≤ z ≤ z_max.

        Parameters
        ----------
        z_min, z_max
            At least two channels must lie between them.

        Examples
        --------
        >>> eorlab.demo().between(8.5, 8.7).shape
        (128, 128, 33)
        """
        channels = select_channels(self.redshifts, z_min, z_max)
        redshifts, cell, pixel_rad = self.redshifts[channels], self.cell_size_mpc, self.metadata.get("pixel_rad")
        if (
            diagnostics.compute_pixel_scale_error(pixel_rad, cell, self.distances_mpc)
            > diagnostics.MAX_PIXEL_SCALE_ERROR
        ):
            cell = self.metadata["pixel_rad"] * self.cosmology.distance_at_mean_frequency(redshifts)
        return self.replace(
            brightness_temp=self.brightness_temp[..., channels], redshifts=redshifts, cell_size_mpc=cell
        )

    @cached_property
    def neutral_fraction(self) -> np.ndarray | None:
        """Each channel's true neutral fraction by volume, if the metadata record one. See `history_record`."""
        return interpolate_neutral_fraction(self.metadata, self.redshifts)

    @property
    def observation(self) -> ObservationRecord | None:
        """The record of how `observe` made this lightcone, or None if it is not a mock observation."""
        return ObservationRecord.from_metadata(self.metadata)

    @property
    def is_synthesised_observation(self) -> bool:
        """Whether this is a realisation of an observation, so that it has noise but no record of it."""
        return self.observation is not None and self.observation.is_synthesised

    @cached_property
    def flagged(self) -> np.ndarray:
        """A mask of the channels without data: all NaN, or constant without being fully ionised."""
        # In an observation with noise, even a fully ionised channel is not empty.
        is_noiseless = not (self.observation and self.observation.has_noise)
        neutral_fraction = self.neutral_fraction if is_noiseless else None
        flagged = find_flagged_channels(self.brightness_temp, neutral_fraction)
        flagged.flags.writeable = False
        return flagged

    def with_flags(self, channels: ArrayLike) -> Self:
        """Return a copy in which `channels` are also flagged, by setting them to NaN.

        Parameters
        ----------
        channels
            Channel indices, or a boolean mask with one entry per channel.

        Examples
        --------
        >>> int(eorlab.demo().with_flags([3, 4]).flagged.sum())
        2
        """
        flagged, selection = self.flagged.copy(), np.asarray(channels)
        try:
            flagged[selection if selection.size else []] = True
        except IndexError:
            raise EorlabError(
                f"channels must be integer indices from 0 to {self.shape[2] - 1}, or a boolean mask of length "
                f"{self.shape[2]}, for {self.name}."
            ) from None
        return self.replace(brightness_temp=np.where(flagged, np.nan, self.brightness_temp))

    @property
    def trimmed(self) -> Self:
        """The lightcone without its leading and trailing flagged channels."""
        return self.select_channels(self.live_band)

    def select_channels(self, channels: slice) -> Self:
        """Return a contiguous range of `channels`, with the same cell size and flags.

        Examples
        --------
        >>> eorlab.demo().select_channels(slice(10, 30)).shape
        (128, 128, 20)
        """
        if channels.indices(self.shape[2]) == (0, self.shape[2], 1):
            return self
        cube = np.where(self.flagged[channels], np.nan, self.brightness_temp[..., channels])
        return self.replace(brightness_temp=cube, redshifts=self.redshifts[channels])

    def untrimmed(self, cube: np.ndarray) -> np.ndarray:
        """Pad `cube`, which has the shape of `trimmed`, to this lightcone's shape with NaN channels.

        Examples
        --------
        >>> lightcone = eorlab.demo().with_flags([0])
        >>> lightcone.untrimmed(lightcone.trimmed.brightness_temp).shape == lightcone.shape
        True
        """
        padding = self.live_band.start, self.shape[2] - self.live_band.stop
        return np.pad(cube, [(0, 0), (0, 0), padding], constant_values=np.nan) if any(padding) else cube

    @property
    def live_band(self) -> slice:
        """The slice of channels that `trimmed` retains."""
        unflagged = np.flatnonzero(~self.flagged)
        return slice(int(unflagged[0]), int(unflagged[-1]) + 1) if len(unflagged) > 1 else slice(0, self.shape[2])

    @property
    def flag_summary(self) -> str | None:
        """A message that lists the flagged channels, or None if there are none."""
        return diagnostics.describe_flags(self.name, self.flagged, self.redshifts)

    @cached_property
    def brightness_limit_mk(self) -> float:
        """The magnitude beyond which a value is corrupt: 10⁷ mK, or more if all channels hold a bright source."""
        return diagnostics.compute_brightness_limit(diagnostics.compute_channel_peaks(self.brightness_temp))

    @cached_property
    def fault(self) -> str | None:
        """The validation error of the values, or None. An invalid lightcone can still be sliced and exported."""
        return diagnostics.describe_invalid_values(
            self.name, self.brightness_temp, self.flagged, self.redshifts, self.brightness_limit_mk
        )

    def usable_values(self, analysis: str = "This analysis") -> np.ndarray:
        """Return the cube, or raise `EorlabError` if it has invalid values, flags or no single cell size.

        Parameters
        ----------
        analysis
            The name of the analysis, capitalised for the start of the error message.

        Examples
        --------
        >>> eorlab.demo().usable_values("Synthesis").ndim
        3
        """
        cube = self.unflagged_values()
        self.require_one_cell_size()
        diagnostics.check_no_flags(self.name, self.flagged, self.redshifts, analysis)
        return cube

    def require_one_cell_size(self) -> None:
        """Raise `EorlabError` if an image cube's comoving pixel size differs from `cell_size_mpc` by over 2%."""
        scale_error = diagnostics.compute_pixel_scale_error(
            self.metadata.get("pixel_rad"), self.cell_size_mpc, self.distances_mpc
        )
        if scale_error > diagnostics.MAX_PIXEL_SCALE_ERROR:
            middle = self.distances_mpc[self.shape[2] // 2]
            low, high = self.cosmology.redshift_at(
                middle * (1 + 0.9 * diagnostics.MAX_PIXEL_SCALE_ERROR * np.array([-1, 1]))
            )
            raise EorlabError(
                f"The pixels of {self.name} have one angle, so their comoving size differs from cell_size_mpc by up to "
                f"{scale_error:.1%} at the band edges, which biases the power by up to twice that. "
                f"Load a narrower band, such as `z_range=({low:.2f}, {high:.2f})`."
            )

    def unflagged_values(self) -> np.ndarray:
        """Return the cube with zeros in the `flagged` channels, for an analysis that excludes them.

        Examples
        --------
        >>> float(eorlab.demo().with_flags([3]).unflagged_values()[..., 3].max())
        0.0
        """
        if self.fault:
            raise EorlabError(self.fault)
        return np.where(self.flagged, 0, self.brightness_temp) if self.flagged.any() else self.brightness_temp

    @property
    def grid_summary(self) -> str:
        """A one-line description of the shape, cell size and redshift range."""
        cells = " × ".join(map(str, self.shape))
        return f"{cells} cells of {self.cell_size_mpc:.4g} Mpc, z = {self.redshifts[0]:.4g} to {self.redshifts[-1]:.4g}"

    def __repr__(self) -> str:
        return f"<Lightcone {self.name!r}: {self.grid_summary}>"

    def _repr_html_(self) -> str:
        low, high = self.frequencies_mhz[[-1, 0]]
        lines = [
            self.grid_summary,
            f"{low:.1f} to {high:.1f} MHz; {self.cosmology}{' (assumed)' * self.cosmology.assumed}",
            *self.notes,
            *filter(None, [self.flag_summary, self.fault]),
        ]
        return render_html_summary(
            self.name, lines, self.brightness_temp[:, self.shape[1] // 2], self.brightness_limit_mk
        )
