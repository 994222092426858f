"""The tables that `dgseg reproduce` supports, keyed by name."""

from dgseg.experiments.published.revt import REVT_TABLES
from dgseg.experiments.published.spcnet import REVT_COMPARATOR_TABLE, SPCNET_TABLES

PAPER_TABLES = {**REVT_TABLES, "revt-7-comparators": REVT_COMPARATOR_TABLE, **SPCNET_TABLES}
