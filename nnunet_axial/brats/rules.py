"""The post-processing rules that BraTS entrants use."""

from nnunet_axial.scoring.rules import Rule

# The 2021 winner took 200 mm³ for all ET; that of 2023 took 250, 150 and 100 for components.
COMPONENTS_MM3 = (5, 10, 25, 50, 100, 150, 250, 500)
TOTALS_MM3 = (50, 100, 200, 300, 500, 1000)
CORE = ("NCR", "NET")

# In the order in which they are applied.
RULES = {
    "wt_components": Rule("WT", True, (), "are removed", COMPONENTS_MM3),
    "gtv_components": Rule("GTV", True, (), "are removed", COMPONENTS_MM3),
    "tc_components": Rule("TC", True, ("ED",), "become oedema", COMPONENTS_MM3),
    "small_et": Rule("ET", False, CORE, "becomes non-enhancing core", TOTALS_MM3),
    "et_components": Rule("ET", True, CORE, "become non-enhancing core", COMPONENTS_MM3),
}
