"""Pieces of PromQL that follow the dashboards' variables."""

MODEL = 'model=~"$model"'
REPLICA = f'{MODEL}, replica=~"$replica"'
EACH = "model, replica"


def series(name: str, where: str = "", scope: str = REPLICA) -> str:
    """`scope` is MODEL for a series that belongs to no replica."""
    return f"degas_{name}{{{', '.join(filter(None, (scope, where)))}}}"


def total(by: str, values: str) -> str:
    return f"sum by ({by}) ({values})" if by else f"sum({values})"


def rate(name: str, by: str, where: str = "", scope: str = REPLICA) -> str:
    return total(by, f"rate({series(name, where, scope)}[$__rate_interval])")


def increase(name: str, by: str, where: str = "", scope: str = REPLICA, over: str = "$__rate_interval") -> str:
    return total(by, f"increase({series(name, where, scope)}[{over}])")


def ratio(part: str, whole: str) -> str:
    """With nothing to divide by there is a gap in the line, and not a NaN."""
    return f"{part} / ({whole} > 0)"


def percentiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", "model, le")
    return {f"{{{{model}}}} p{rank}": f"histogram_quantile({rank / 100}, {buckets}) >= 0" for rank in (50, 95, 99)}
