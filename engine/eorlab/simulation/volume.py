"""The geometry of a simulation box, and the mapping from its slices to channels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from eorlab.cosmology import Cosmology, compute_bin_edges, compute_frequency, compute_redshift
from eorlab.errors import EorlabError
from eorlab.lightcone import Lightcone
from eorlab.lightcone.checks import validate_cell_size, validate_redshifts
from eorlab.lightcone.core import EVEN_SPACING_TOLERANCE
from eorlab.simulation.linear_theory import LinearTheory
from eorlab.simulation.settings import MODEL, CosmologySettings, GridSettings, SimulationSettings

# The box of a shallow lightcone is padded by this depth, so that its two ends are not periodic neighbours.
PADDING_DEPTH_MPC = 100.0


@dataclass(frozen=True, eq=False)
class Volume:
    """A periodic box along the line of sight, independent of the seed. The first `depth` slices are visible.

    `shape` counts cells of transverse size `cell_mpc` and depth `slice_mpc`. `near_mpc` is the comoving distance to the
    near face. `edges` are the channel edges in slices from that face, and `redshifts` are the increasing channel
    redshifts. `record` holds the settings that it was built from, if any. If `coeval_redshift` is set, every slice is
    at that redshift.
    """

    shape: tuple[int, int, int]
    cell_mpc: float
    slice_mpc: float
    near_mpc: float
    edges: np.ndarray
    redshifts: np.ndarray
    theory: LinearTheory
    record: Mapping[str, Any] = field(default_factory=dict)
    coeval_redshift: float | None = None

    @classmethod
    def from_lightcone(cls, lightcone: Lightcone) -> Self:
        """Build a volume with the grid and cosmology of `lightcone`.

        A lightcone that is still on the grid from `simulate` gets the same box, so its seed reproduces it.
        """
        lightcone.check_21cm_line("The simulator")
        if (volume := cls._from_simulation_record(lightcone)) is not None:
            return volume
        return cls.from_channels(
            lightcone.shape[:2], lightcone.cell_size_mpc, lightcone.redshifts, LinearTheory(lightcone.cosmology)
        )

    @classmethod
    def _from_simulation_record(cls, lightcone: Lightcone) -> Self | None:
        """Rebuild the volume in the metadata, or return None unless it has the lightcone's grid and cosmology."""
        record, names = (
            lightcone.metadata.get("simulation"),
            {*GridSettings.get_fields(), *CosmologySettings.get_fields()},
        )
        if not isinstance(record, Mapping) or record.get("model") != MODEL or not names <= record.keys():
            return None
        try:
            volume = cls.from_settings(SimulationSettings(**{name: record[name] for name in names}))
        except EorlabError:
            return None
        is_same = (
            (*volume.shape[:2], len(volume.redshifts)) == lightcone.shape
            and volume.theory.cosmology == lightcone.cosmology
            and np.allclose(
                np.r_[volume.cell_mpc, volume.redshifts], np.r_[lightcone.cell_size_mpc, lightcone.redshifts], 1e-9, 0
            )
        )
        return volume if is_same else None

    @classmethod
    def from_channels(
        cls, sky_shape: tuple[int, int], cell_mpc: float, redshifts: ArrayLike, theory: LinearTheory
    ) -> Self:
        """Build a volume of `sky_shape` cells of `cell_mpc`, with nearly cubic cells, for channels at `redshifts`.

        Each channel extends halfway to its neighbours.
        """
        cell_mpc, redshifts = validate_cell_size(cell_mpc), np.sort(validate_redshifts(redshifts, np.size(redshifts)))
        if min(*sky_shape, len(redshifts)) < 2:
            raise EorlabError(
                f"A simulation needs at least 2 cells along every axis; got {(*sky_shape, len(redshifts))}."
            )
        edges = compute_bin_edges(theory.cosmology.distance(redshifts))
        spacing = (edges[-1] - edges[0]) / len(redshifts)
        # Slice and channel depths have an integer ratio, since resampling would otherwise smooth the line of sight.
        slice_mpc = spacing / round(spacing / cell_mpc) if spacing > cell_mpc else spacing * round(cell_mpc / spacing)
        slice_edges = (edges - edges[0]) / slice_mpc
        depth = int(np.ceil(slice_edges[-1] - 1e-6))
        box_depth = fft.next_fast_len(max(depth, min(*sky_shape, depth + int(PADDING_DEPTH_MPC / slice_mpc))))
        return cls(
            (sky_shape[0], sky_shape[1], box_depth),
            cell_mpc,
            float(slice_mpc),
            edges[0],
            slice_edges,
            redshifts,
            theory,
        )

    @classmethod
    def from_settings(cls, settings: GridSettings) -> Self:
        """Build a volume of cubic cells from `settings`, adjusting the band edges to an integer number of slices.

        If `settings` has no cosmology, the default `CosmologySettings` is used.
        """
        parameters = settings if isinstance(settings, CosmologySettings) else CosmologySettings()
        cosmology = Cosmology(
            parameters.little_h, parameters.omega_m, parameters.omega_b, sigma_8=parameters.sigma_8, n_s=parameters.n_s
        )
        cell_mpc = settings.side_mpc / settings.cells
        near, far = cosmology.distance([settings.z_min, settings.z_max])
        depth = round((far - near) / cell_mpc)
        if depth < 2:
            raise EorlabError(
                f"z_min = {settings.z_min:g} and z_max = {settings.z_max:g} span fewer than two cells. "
                "Give a z_max further above z_min."
            )
        near, far = (near + far - depth * cell_mpc) / 2, (near + far + depth * cell_mpc) / 2
        point_count = 2 * (settings.channels or depth) + 1  # alternating edges and centres
        if settings.even_in == "distance":
            distances = np.linspace(near, far, point_count)
        else:
            max_mhz, min_mhz = compute_frequency(cosmology.redshift_at([near, far]))
            frequencies = np.linspace(max_mhz, min_mhz, point_count)
            distances = cosmology.distance(compute_redshift(frequencies))
        record = {name: getattr(settings, name) for name in GridSettings.get_fields()}
        return cls(
            (settings.cells, settings.cells, max(depth, settings.cells)),
            cell_mpc,
            cell_mpc,
            near,
            ((distances[::2] - near) / cell_mpc).clip(0, depth),
            cosmology.redshift_at(distances[1::2]),
            LinearTheory(cosmology),
            record | {name: getattr(parameters, name) for name in CosmologySettings.get_fields()},
        )

    def to_coeval(self, redshift: float) -> Self:
        """Return the full box with every slice at `redshift`."""
        depth, cosmology = self.shape[2], self.theory.cosmology
        return type(self)(
            self.shape,
            self.cell_mpc,
            self.slice_mpc,
            cosmology.distance(redshift) - depth * self.slice_mpc / 2,
            np.arange(depth + 1.0),
            cosmology.redshifts_around(redshift, depth, self.slice_mpc),
            self.theory,
            {**self.record, "coeval_redshift": redshift},
            redshift,
        )

    @property
    def depth(self) -> int:
        """The number of visible slices, which are those that the channels cover."""
        return int(np.ceil(self.edges[-1] - 1e-6))

    @property
    def cell_sizes_mpc(self) -> tuple[float, float, float]:
        return self.cell_mpc, self.cell_mpc, self.slice_mpc

    @property
    def cell_radius_mpc(self) -> float:
        """The radius of a sphere with a cell's volume."""
        return (3 / (4 * np.pi) * self.cell_mpc**2 * self.slice_mpc) ** (1 / 3)

    def compute_slice_redshifts(self, slices: np.ndarray) -> np.ndarray:
        """Return the redshift at the indices `slices`, which may be outside the box."""
        if self.coeval_redshift is not None:
            return np.full(len(slices), self.coeval_redshift)
        return self.theory.cosmology.redshift_at(self.near_mpc + (slices + 0.5) * self.slice_mpc)

    @cached_property
    def slice_redshifts(self) -> np.ndarray:
        """The redshift of each visible slice."""
        return self.compute_slice_redshifts(np.arange(self.depth))

    def compute_efficiency_evolution(self, redshifts: ArrayLike, redshift_index: float) -> np.ndarray:
        """Return (1 + z)^`redshift_index` at `redshifts`, normalised to 1 at the central channel."""
        return np.asarray((np.add(1, redshifts) / (1 + np.median(self.redshifts))) ** redshift_index)

    def average_over_channels(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, whose last axis is the visible slices, over each channel."""
        return values if self._overlap_weights is None else values @ self._overlap_weights

    @cached_property
    def _overlap_weights(self) -> np.ndarray | None:
        """The fraction of each channel in each slice, shape (slice, channel), or None if they coincide."""
        faces = np.arange(self.depth + 1)
        if len(faces) == len(self.edges) and abs(faces - self.edges).max() <= EVEN_SPACING_TOLERANCE:
            return None
        overlaps = np.diff(self.edges.clip(faces[:-1, None], faces[1:, None]))
        return (overlaps / overlaps.sum(0)).astype(np.float32)
