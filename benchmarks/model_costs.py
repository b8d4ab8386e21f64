"""Parameters and FLOPs of every variant, at its native size and at the 224 px that PAPU_TonSeg reports.

python benchmarks/model_costs.py
"""

from dataclasses import replace

from ablation import VARIANTS

from tumamba.models import build
from tumamba.models.cost import count_cost

if __name__ == "__main__":
    print("| Variant | Size | M parameters | GFLOPs | GFLOPs at 224 px |\n|---|---|---|---|---|")
    for name, variant in VARIANTS.items():
        native, at_224 = (
            count_cost(build(replace(variant.config, size=s))) for s in (variant.config.size, 224)
        )
        figures = (native.parameters / 1e6, native.multiply_adds / 1e9, at_224.multiply_adds / 1e9)
        print(f"| {name} | {native.size} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
