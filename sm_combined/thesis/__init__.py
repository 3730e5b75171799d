"""The tables of Oliveira (2014), with each printed value beside the computed one.

The raw data are not public. By default the maize tables use a synthetic stand-in that was built to
match the printed statistics, and the cattle table a simulation. Pass a frame to use other data.
"""

from sm_combined.thesis.quoted import heritabilities
from sm_combined.thesis.tables import appendix_f, table_2_2, table_3_1, table_3_2, table_4_1

__all__ = ["appendix_f", "heritabilities", "table_2_2", "table_3_1", "table_3_2", "table_4_1"]
