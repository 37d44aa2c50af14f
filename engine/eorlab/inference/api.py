"""The inference entry point: select a posterior density for a lightcone, sample it and save the chain."""

from collections.abc import Generator, Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from eorlab.errors import EorlabError
from eorlab.inference.band_powers.fit import iter_table_fit
from eorlab.inference.emulator.emulator import Emulator, shipped_emulator
from eorlab.inference.neutral_fraction.history_fit import fit_history
from eorlab.inference.neutral_fraction.source_prior import (
    LOG_CMB_OVER_SPIN,
    MEAN_NEUTRAL_FRACTION,
    compute_log_ratio,
    get_prior,
    get_source_parameters,
)
from eorlab.inference.posterior.chain_summary import load_posterior, save_posterior
from eorlab.inference.posterior.sampler import Chain, iter_chain
from eorlab.inference.prior import Prior, Range
from eorlab.inference.settings import InferSettings
from eorlab.inference.spectrum_fit import SpectrumFit
from eorlab.inference.summaries.preprocessing import compute_slice_weights
from eorlab.inference.summaries.protocol import DEFAULT_STATISTIC, SPECTRA, normalise_statistic_name
from eorlab.inference.summary_fit import SummaryFit
from eorlab.io.checkpoint import Checkpoint, list_changed_settings
from eorlab.io.storage import PathLike, StoredFormat, check_output_absent, expand_user
from eorlab.lightcone import Lightcone
from eorlab.provenance import build_provenance
from eorlab.recovery.ancillary import Cube, load_observation
from eorlab.runtime.steps import Progress, finish
from eorlab.simulation.model import get_cmb_over_spin, get_simulation_settings
from eorlab.simulation.settings import MODEL, CosmologySettings
from eorlab.telescope.observation import get_observation_settings, has_recorded_foregrounds, recorded

CHAIN_CHECKPOINT = StoredFormat("chain checkpoint", 1)
# The largest fractional difference in a cosmological parameter that an emulator accepts.
COSMOLOGY_TOLERANCE = 2e-3
OPTIONAL_SETTINGS = ("assume_heated", "constraints", "sky_area_deg2")


def infer(
    cone: Lightcone | xr.Dataset | PathLike,
    emulator: Emulator | None = None,
    *,
    noise: Cube | None = None,
    other_half: Cube | None = None,
    psf: Cube | None = None,
    primary_beam: Cube | None = None,
    fix: Mapping[str, float] | None = None,
    prior: Mapping[str, Range] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
    **settings: Any,
) -> xr.Dataset:
    """Infer the reionisation history and the astrophysical parameters from a lightcone.

    The first fit on a new grid simulates mocks, which takes a few minutes. They are cached in the user's cache
    directory, or in ``EORLAB_CACHE``, so another observation of that grid only trains an estimator.

    Parameters
    ----------
    cone
        A lightcone from any code, in mK, between z = 5.5 and 13, with or without a recorded observation, or its
        path. Or band powers from `load_band_powers`, or the result of `recover`.
    emulator
        An emulator from `train`, to infer the parameters of its campaign instead of the history.
    noise, other_half, psf, primary_beam
        For data without a recorded observation, as for `recover`: a noise-only cube or the second data split, and
        optionally the point-spread function and the primary beam.
    fix
        Fixed values, by parameter name.
    prior
        Restricted (low, high) ranges, by parameter name.
    out
        The output path of the chain. Repeating the call resumes an interrupted chain.
    overwrite
        Replace an existing `out`.
    scheduler, workers
        The dask scheduler or the local process count for simulating mocks, as for `run_campaign`.
    **settings
        ``statistic``: ``power``, ``moments``, ``shapes``, ``minkowski`` or ``scattering``, alone or joined by ``+``.
        A spectrum, such as ``eps``, is fitted with the pretrained emulator, on its grid. ``hours``: observe `cone`
        first. ``assume_heated``: assume gas far hotter than the CMB instead of marginalising over its heating. Also
        ``mocks``, ``walkers``, ``steps`` and ``seed``. For band powers: ``constraints`` and ``sky_area_deg2``.

    Returns
    -------
    xarray.Dataset
        ``median``, ``interval_68``, ``interval_95`` and ``samples``, over ``parameter``. The history is
        ``neutral_fraction``, with ``neutral_fraction_68`` and ``neutral_fraction_95``, over ``redshift``.
        Unless heating is assumed, ``log_cmb_over_spin`` is both a parameter and a history like it: log₁₀ T_CMB / T_S,
        averaged over the neutral gas. The attributes hold the fit's ``p_value``, the treatment of ``heating`` and a
        list of ``warnings``.

    Raises
    ------
    EorlabError
        If `cone` is outside the model (p < 0.001), or is incompatible with `emulator`.

    Examples
    --------
    >>> eorlab.infer(eorlab.demo(), steps=100).parameter.values.tolist()
    ['m_min', 'n_ion', 'r_mfp', 'mean_neutral_fraction', 'log_cmb_over_spin']
    """
    cubes: dict[str, Any] = {"noise": noise, "other_half": other_half, "psf": psf, "primary_beam": primary_beam}
    cubes = {name: cube for name, cube in cubes.items() if cube is not None}
    if not isinstance(cone, xr.Dataset):
        cone, cubes = load_observation(cone, None, **cubes)
    return finish(
        iter_inference(
            cone,
            InferSettings(**settings),
            emulator,
            ancillary_cubes=cubes,
            fix=fix,
            prior=prior,
            output_path=out,
            overwrite=overwrite,
            scheduler=scheduler,
            workers=workers,
        )
    )


def iter_inference(
    lightcone: Lightcone | xr.Dataset,
    settings: InferSettings,
    emulator: Emulator | None = None,
    *,
    ancillary_cubes: Mapping[str, Cube] | None = None,
    fix: Mapping[str, float] | None = None,
    prior: Mapping[str, Range] | None = None,
    output_path: PathLike | None = None,
    overwrite: bool = False,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Generator[Progress, None, xr.Dataset]:
    """Run `infer` incrementally. An interrupted or shorter chain of the same run at `output_path` is resumed."""
    if isinstance(lightcone, xr.Dataset):
        if emulator or ancillary_cubes:
            raise EorlabError("An emulator and ancillary cubes apply only to a lightcone. Leave them out for a table.")
        if output_path is not None:
            check_output_absent(output_path, overwrite=overwrite)
        posterior = yield from iter_table_fit(lightcone, settings, fix, prior)
        if output_path is not None:
            save_posterior(posterior, output_path, overwrite=overwrite)
        return posterior
    if settings.constraints or settings.sky_area_deg2:
        raise EorlabError("`constraints` and `sky_area_deg2` apply only to a table of band powers. Omit them.")
    lightcone.check_21cm_line("Inference")
    _check_hours(lightcone, settings.hours)
    settings = settings.replace(
        statistic=normalise_statistic_name(settings.statistic or (emulator.names[0] if emulator else DEFAULT_STATISTIC))
    )
    if ancillary_cubes and (emulator or settings.hours or settings.statistic in SPECTRA):
        raise EorlabError(
            "Mocks with the noise of user-supplied cubes support the history alone. "
            "Leave out `emulator`, `hours` and any `statistic` that is a spectrum."
        )
    problem: SpectrumFit | SummaryFit
    if emulator is None and settings.statistic not in SPECTRA:
        restricted_prior = get_prior(assume_heated=settings.assume_heated).restrict(fix, prior)
        problem = yield from fit_history(
            lightcone, settings, restricted_prior, ancillary_cubes or {}, scheduler=scheduler, workers=workers
        )
    else:
        if has_recorded_foregrounds(lightcone):
            raise EorlabError(
                f"{lightcone.name} has foregrounds, and no emulator was trained on cleaned mocks. "
                "Leave out `emulator` and `statistic`."
            )
        emulator = emulator or shipped_emulator()
        _check_same_model(lightcone, emulator)
        _check_same_cosmology(lightcone, emulator)
        restricted_prior, is_spectrum = emulator.setup.prior.restrict(fix, prior), settings.statistic in SPECTRA
        problem = (SpectrumFit if is_spectrum else SummaryFit.from_emulator)(
            lightcone, emulator, settings, restricted_prior
        )
    observation_settings = recorded(lightcone)
    identity = settings.as_dict() | {
        "hours": observation_settings.hours if observation_settings else settings.hours,
        "lightcone": lightcone.fingerprint,
        "emulator": problem.fingerprint,
        "prior": dict(
            zip(restricted_prior.names, np.column_stack([restricted_prior.low, restricted_prior.high]), strict=True)
        ),
    }
    # Unset options are omitted, so that a stored chain that lacks them matches.
    identity = {name: value for name, value in identity.items() if value or name not in OPTIONAL_SETTINGS}
    record = build_provenance(**identity)
    del identity["steps"]
    checkpoint = Checkpoint(output_path, CHAIN_CHECKPOINT, **identity)
    start = None
    if output_path is not None and expand_user(output_path).exists() and not overwrite:
        start = _load_resumable_chain(output_path, record, settings.steps, restricted_prior)
    if saved := checkpoint.read(restart=overwrite):
        resumed = Chain.from_dataset(saved["chain"])
        start = resumed if start is None or len(resumed.unit_coordinates) > len(start.unit_coordinates) else start

    for chain in iter_chain(problem.density, settings.walkers, settings.steps, settings.seed, start):
        checkpoint.save_if_due(partial(lambda current_chain: {"chain": current_chain.to_dataset()}, chain))
        yield Progress(
            len(chain.unit_coordinates), settings.steps, "Sampling", {"chain": chain, "prior": restricted_prior}
        )
    posterior = problem.build_posterior(chain)
    posterior = _assign_truth(posterior, lightcone)
    posterior = posterior.assign_attrs(record, statistic=settings.statistic)
    if emulator is None or emulator.grid is not None:  # the heating in a user's own simulations is unknown
        is_heated = emulator is not None or settings.assume_heated
        posterior.attrs["heating"] = "assumed saturated" if is_heated else "marginalised"
    if output_path is not None:
        save_posterior(posterior, output_path, overwrite=overwrite or start is not None)
    checkpoint.remove()
    return posterior


def _check_hours(lightcone: Lightcone, hours: float | None) -> None:
    """Reject `hours` if it differs from the observation that `lightcone` records."""
    observation_settings = recorded(lightcone)
    if (
        hours is not None
        and get_observation_settings(lightcone)
        and (observation_settings is None or observation_settings.hours != hours)
    ):
        description = f"for {observation_settings.hours:g} hours" if observation_settings else "without noise"
        raise EorlabError(f"{lightcone.name} was observed {description}, not for {hours:g}. Leave out `hours`.")


def _check_same_model(lightcone: Lightcone, emulator: Emulator) -> None:
    """Reject `lightcone` and `emulator` from different simulator models, whose parameters are defined differently."""
    record = lightcone.metadata.get("simulation")
    is_earlier = isinstance(record, dict) and record.get("model") != MODEL
    if (is_earlier and emulator.grid) or (get_simulation_settings(lightcone) and emulator.is_of_an_earlier_model):
        raise EorlabError(
            f"{lightcone.name} and the emulator come from different models of eorlab's simulator. "
            f"{'Simulate the lightcone' if is_earlier else 'Run its campaign'} again, "
            "or leave out `emulator` and `statistic`."
        )


def _check_same_cosmology(lightcone: Lightcone, emulator: Emulator) -> None:
    """Reject a lightcone whose cosmology differs from the one in which `simulate` made the emulator's campaign."""
    if emulator.grid is None or lightcone.cosmology.assumed:
        return
    if emulator.setup.describe_grid_mismatch(lightcone.trimmed):  # the fit reports that first
        return
    for name, expected in CosmologySettings().as_dict().items():
        actual = getattr(lightcone.cosmology, "h" if name == "little_h" else name)
        if abs(actual / expected - 1) > COSMOLOGY_TOLERANCE:
            raise EorlabError(
                f"{lightcone.name} has {name}={actual:g}, and the emulator was trained with {name}={expected:g}. "
                "Leave out `emulator` and `statistic`."
            )


def _load_resumable_chain(output_path: PathLike, record: dict[str, str], steps: int, prior: Prior) -> Chain:
    """Load the chain at `output_path` if it matches `record` and is no longer than `steps`; otherwise raise."""
    try:
        saved = load_posterior(output_path)
    except EorlabError, KeyError:
        saved = None
    if saved is None or list_changed_settings(saved.attrs, record) not in ("", "steps") or saved.sizes["draw"] > steps:
        check_output_absent(output_path, overwrite=False)
    assert saved is not None
    values = np.tile(prior.low, (saved.sizes["draw"], saved.sizes["chain"], 1))
    values[..., prior.free] = saved.samples.values.swapaxes(0, 1)
    return Chain(prior.to_unit_cube(values), saved.log_probability.values.T, int(saved.attrs["failures"]))


def _assign_truth(posterior: xr.Dataset, lightcone: Lightcone) -> xr.Dataset:
    """Add the parameters and mean neutral fraction recorded in `lightcone` as `truth`, with NaN where unknown."""
    simulation, lightcone = get_simulation_settings(lightcone), lightcone.trimmed
    values = simulation[0].as_dict() if simulation else {}
    if "redshift" in posterior.dims:
        values |= {"m_min": get_source_parameters(simulation[0])[0]} if simulation else {}
        if lightcone.neutral_fraction is not None:
            weights = compute_slice_weights(lightcone, 1)[:, 0]
            values[MEAN_NEUTRAL_FRACTION] = float(lightcone.neutral_fraction @ weights)
            if (ratios := get_cmb_over_spin(lightcone)) is not None:
                values[LOG_CMB_OVER_SPIN] = float(compute_log_ratio(lightcone.neutral_fraction, ratios, weights))
    return posterior.assign(
        truth=("parameter", [float(values.get(name, np.nan)) for name in posterior.parameter.values])
    )
