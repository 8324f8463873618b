"""`nnunet-axial variants`."""

from rich.table import Table

from nnunet_axial.terminal import console


def variants() -> None:
    """List the named variants, and every setting with its default."""
    from nnunet_axial.recipes.choices import as_typed
    from nnunet_axial.recipes.settings import AabtsRecipe, LgmsuRecipe, Recipe, StockRecipe
    from nnunet_axial.recipes.variants import VARIANTS

    table = _table("Variant", "What it is", "Changed settings")
    for name, variant in VARIANTS.items():
        changes = variant.recipe.model_dump(exclude_defaults=True)
        table.add_row(
            name, variant.description, " ".join(f"{key}={as_typed(v)}" for key, v in changes.items())
        )
    console.print(table, soft_wrap=False)

    kinds: dict[str, type[Recipe]] = {"aabts": AabtsRecipe, "lgmsu": LgmsuRecipe, "nnunet": StockRecipe}
    described = {
        key: field.description
        for kind in kinds.values()
        for key, field in kind.model_fields.items()
        if field.description
    }
    table = _table("Setting", *kinds, "Meaning")
    for key in {key: None for kind in kinds.values() for key in kind.model_fields}:
        fields = [kind.model_fields.get(key) for kind in kinds.values()]
        table.add_row(key, *(as_typed(field.default) if field else "-" for field in fields), described[key])
    console.print()
    console.print(table, soft_wrap=False)
    console.print("\nNext: nnunet-axial train DATASET --variant NAME --set KEY=VALUE")


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(first, no_wrap=True)
    for name in others:
        table.add_column(name, overflow="fold")
    return table
