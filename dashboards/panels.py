"""The kinds of panel, and the frame that the dashboards share. Queries are given as {legend: PromQL}."""

from collections.abc import Mapping, Sequence
from itertools import count
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models

from dashboards.queries import MODEL

Panel = timeseries.Panel | stat.Panel
SHARE = "percentunit"
BY_MODEL, BY_REPLICA = "{{model}}", "{{model}} {{replica}}"
_SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")
_WIDTH = 24
_STATE_COLOURS = {"busy": "green", "bubble": "red", "idle": "#8e8e8e"}


def lines(title: str, explanation: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    legend = options.VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    panel = timeseries.Panel().title(title).description(explanation).unit(unit).min(0).height(8).datasource(_SOURCE)
    panel.legend(legend.placement(common.LegendPlacement.BOTTOM))
    panel.tooltip(options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING))
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
    for target in _targets(queries):
        panel.with_target(target.range())
    return panel.show_points(common.VisibilityMode.NEVER)


def stack(title: str, explanation: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    stacking = options.StackingConfig().mode(common.StackingMode.NORMAL).group("A")
    return lines(title, explanation, unit, queries).stacking(stacking).fill_opacity(70)


def states(title: str, explanation: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """Busy, bubble and idle, which fill the panel and always have the same colours."""
    panel = stack(title, explanation, SHARE, queries).max(1)
    for state, colour in _STATE_COLOURS.items():
        panel.override_by_name(state, [models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})])
    return panel


def number(title: str, explanation: str, unit: str, queries: Mapping[str, str], red: float | None = None) -> stat.Panel:
    """The present value, shown in red from `red` up."""
    steps = [models.Threshold(None, "text" if red is None else "green")]
    steps += [] if red is None else [models.Threshold(red, "red")]
    panel = stat.Panel().title(title).description(explanation).unit(unit).height(4).datasource(_SOURCE).no_value("-")
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
    panel.reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(common.BigValueGraphMode.NONE)
    if any("{{" in legend for legend in queries):
        panel.text_mode(common.BigValueTextMode.VALUE_AND_NAME)
    for target in _targets(queries):
        panel.with_target(target.instant())
    return panel


def frame(uid: str, title: str, about: str, sections: Mapping[str, Sequence[Sequence[Panel]]]) -> dashboard.Dashboard:
    """Each section is a list of lines, and the panels of a line share its width."""
    board = dashboard.Dashboard(f"Degas / {title}").uid(uid).description(about).tags(["degas"])
    board.refresh("30s").time("now-1h", "now").timezone("browser").tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("Degas").type(models.DashboardLinkType.DASHBOARDS).tags(["degas"])
    # The SDK's default hides the links in a menu.
    others.build().placement = None  # type: ignore[assignment]
    board.link(others.include_vars(True).keep_time(True))
    board.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    board.with_variable(_choice("model", "degas_replicas"))
    board.with_variable(_choice("replica", f"degas_engine_info{{{MODEL}}}"))
    ids = count(1)
    for heading, section in sections.items():
        board.with_row(dashboard.Row(heading).id(next(ids)))
        for line in section:
            for panel in line:
                board.with_panel(panel.id(next(ids)).span(_WIDTH // len(line)))
    return board


def _targets(queries: Mapping[str, str]) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().datasource(_SOURCE).ref_id(letter).expr(query).legend_format(legend)
        for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False)
    ]


def _choice(label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(_SOURCE)
    variable.query(f"label_values({series}, {label})").refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    # As a pattern, All takes in replicas that start after the page was loaded.
    variable.multi(True).include_all(True).all_value(".*").sort(models.VariableSort.ALPHABETICAL_ASC)
    return variable.current(models.VariableOption(text="All", value="$__all"))
