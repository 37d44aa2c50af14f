"""Settings of campaigns, training runs, chains and forecasts."""

import param

from eorlab.inference.summaries.protocol import DEFAULT_STATISTIC, SPECTRA, list_summary_names
from eorlab.settings import Settings
from eorlab.simulation.settings import GridSettings, SimulationSettings
from eorlab.telescope.settings import ObserveSettings


def _create_range_parameter(name: str) -> param.Range:
    return param.Range(SimulationSettings.param[name].softbounds, doc=f"The prior of {name}.")


def _copy_observe_parameter(name: str) -> param.Number:
    template = ObserveSettings.param[name]
    return param.Number(
        template.default, bounds=template.bounds, inclusive_bounds=template.inclusive_bounds, doc=template.doc
    )


class SummarySettings(Settings):
    """The statistics measured on each lightcone of a campaign, and the arrays that observe it.

    Examples
    --------
    >>> eorlab.SummarySettings(summaries="power,moments", layouts="AA*").summary_hours
    '1000,104'
    """

    bins = param.Integer(10, bounds=(3, 20), doc="Logarithmic bins in k. The spherical spectra drop the outer two.")
    redshift_bins = param.Integer(6, bounds=(1, 32), doc="Redshift bins of the sPS and ePS.")
    layouts = param.String("AA*,AA4", doc="Comma-separated arrays to simulate: AA*, AA4, tables of stations, or none.")
    sensitivity = param.String(None, doc="analytic, the default, SKAO or a table, as for `eorlab observe`.")
    declination_deg = _copy_observe_parameter("declination_deg")
    hours_per_day = _copy_observe_parameter("hours_per_day")
    summaries = param.String(
        None, doc=f"Comma-separated summaries to measure besides the spectra: {', '.join(list_summary_names())}."
    )
    summary_hours = param.String(
        "1000,104", doc="Comma-separated hours of the first array for the summaries, besides the noise-free case."
    )
    seed = param.Integer(0, bounds=(0, 10**5), doc="Seed of the design, the simulations and the noise.")


class DesignSettings(GridSettings):
    """The simulation design of a campaign. It also has the grid fields that `simulate` takes.

    Examples
    --------
    >>> eorlab.DesignSettings(cells=32, points=100).r_mfp_range
    (15, 25)
    """

    points = param.Integer(500, bounds=(10, 100_000), doc="Points of the Latin hypercube.")
    repeats = param.Integer(12, bounds=(1, 1000), doc="Seeds at which every point is run.")
    mock_seeds = param.Integer(1500, bounds=(10, 100_000), doc="Seeds for the covariance, each run at eight points.")
    m_min_range = _create_range_parameter("m_min")
    n_ion_range = _create_range_parameter("n_ion")
    r_mfp_range = _create_range_parameter("r_mfp")


class TrainSettings(Settings):
    """The statistics, epoch limit and seed of `train`.

    Examples
    --------
    >>> eorlab.TrainSettings(statistics="eps,power+moments").epochs
    4000
    """

    epochs = param.Integer(4000, bounds=(1, 10**6), doc="Maximum number of epochs for each statistic.")
    statistics = param.String(
        None,
        doc="""Comma-separated statistics to train. By default, every spectrum, and the campaign's summaries
        alone and all joined.""",
    )
    seed = param.Integer(0, bounds=(0, None), doc="Seed of the split and of the initial weights.")


class InferSettings(Settings):
    statistic = param.String(
        None,
        doc=f"""What to fit: {", ".join(list_summary_names())}, alone or joined by +; or one of the spectra that an
        emulator predicts: {", ".join(SPECTRA)}. By default, {DEFAULT_STATISTIC}, or the first that `emulator` has.""",
    )
    mocks = param.Integer(
        None, bounds=(120, 10**6), doc="Mocks to simulate for a new configuration. By default, 600 to 6000, by size."
    )
    hours = param.Number(
        None,
        bounds=(0, 1e9),
        inclusive_bounds=(False, True),
        doc="Observe a noise-free lightcone for this long first. An observed lightcone already records its hours.",
    )
    assume_heated = param.Boolean(
        False,
        doc="Assume gas far hotter than the CMB, for tighter intervals. By default, heating is marginalised over.",
    )
    constraints = param.String(
        None,
        doc="""For a table: constraints from other probes, separated by semicolons, such as
        "tau = 0.054 +- 0.007; x_HI(5.9) < 0.06 +- 0.05".""",
    )
    sky_area_deg2 = param.Number(
        None,
        bounds=(0.01, 41253),
        doc="For a table with no column of modes: the area that sets its sample variance. By default, 16 deg².",
    )
    walkers = param.Integer(48, bounds=(4, 2000), doc="Walkers of the ensemble.")
    steps = param.Integer(6000, bounds=(10, 200_000), doc="Steps of each walker.")
    seed = param.Integer(0, bounds=(0, None), doc="Seed of the chain, and of any noise that is added.")


class ForecastSettings(Settings):
    """The survey that `forecast` describes, and the number of mocks for the coverage test.

    Examples
    --------
    >>> eorlab.ForecastSettings(mocks=50, layout="AA4").seed
    0
    """

    mocks = param.Integer(400, bounds=(1, 100_000), doc="Independent mocks from the prior, to measure coverage.")
    field = param.Number(
        1.73**2,
        bounds=(0, None),
        inclusive_bounds=(False, True),
        doc="Area of the survey over that of one box, for the widths. Coverage is always that of one box.",
    )
    layout = param.String(None, doc="Which of the emulator's arrays observes. By default, its first.")
    seed = param.Integer(0, bounds=(0, 10**5), doc="Seed of the mocks.")
