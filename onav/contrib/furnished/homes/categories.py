"""The categories that homes have places for, and their names in Sweet Home 3D's libraries.

The names are model-labelled, from the catalogues and from pictures of the models.
"""

import re

_GOALS = {
    "chair": "chair, armchair, armchair ottoman, chair with cushion",
    "bed": "bed",
    "plant": "plant, bamboo, bonsai tree, cactus, ficus, flowers, lily, orchids, spathiphyllum, "
    "tulips, yucca",
    "toilet": "toilet, toilets, toilets unit",
    "tv_monitor": "tv, tv 16:9, television, monitor, imac 1998, imac 2004",
    "sofa": "sofa, couch, sofa 2 seats, sofa 3 seats, convertible sofa bz",
    "table": "table, desk, table on trestles, table with tablecloth",
    "stool": "stool, ottoman, piano bench, puff",
    "shelves": "shelves, bookcase",
    "wardrobe": "wardrobe, cupboard, high cabinet",
    "chest_of_drawers": "bedside table, chest, dresser, dresser with drawers, filing cabinet, "
    "television cabinet, tv stand",
    "counter": "drawers cabinet, island, lower cabinet, lower corner cabinet",
    "sink": "sink, lavatory, sink cabinet, vanity, washbasin",
    "bathtub": "bath, bathtub",
    "refrigerator": "refrigerator, fridge",
    "washing_machine": "washing machine, dryer machine",
    "lamp": "lamp, lantern",
    "radiator": "radiator",
    "vase": "vase, old jar",
    "box": "box, crate, trunck",
    "trash_can": "trash can, dustbin, recycling bin",
    "gym_equipment": "abdominal bench, fitness tower, indoor bike, punching ball, treadmill",
    "piano": "piano",
}
_SCENERY = {
    "wall_cabinet": "glass door cabinet, hood, upper cabinet, upper shelves cabinet",
    "ceiling_lamp": "ceiling fan, ceiling lamp, hanging light, pendant lamp",
    "stove": "stove",
    "shower": "shower stall",
    "towel": "towel",
    "kitchenware": "apples, blender, boiler, bowl with fruits, bread box, coffee brewer, "
    "coffee machine, coffee maker, cooker, deep fryer, knife stand, microwave, mixer, "
    "paper towel holder, small oven, teapot, toaster, utensils pot, wine bottle",
    "ornament": "deer, folded clothes, handbag, ibook, laptop, letter tray, mini stereo, "
    "phone, printer and scanner, radio, table fan, teddy bear",
    "clutter": "backpack, barrel, briefcase, clothes basket, clothes rack, doll house, "
    "electric guitar, extinguisher, gift, rocking horse, safe, speaker, step ladder, suitcase, "
    "water cooler, wheelchair",
}
_MISLEADING = (
    "baby bed, baby high chair, bar chair, chandelier lamp, changing table, child chair, "
    "children chair, children table, dressing table, football table, medicine box, mezzanine bed, "
    "opened convertible sofa bz, outdoor lamp, pool table, propane stove, ryokan chair, "
    "street lamp, technical table"
)
"""These names end like a category's name, but people would not agree that they are one."""
_OUTDOORS = ("exterior", "vehicles", "characters", "doors and windows", "staircases")
_TALLEST_BOX = 0.8
_OVERHEAD = 1.4

GOALS = tuple(_GOALS)
SCENERY = tuple(_SCENERY)
_BY_NAME: dict[str, str | None] = {
    name: category for category, names in (_GOALS | _SCENERY).items() for name in names.split(", ")
} | dict.fromkeys(_MISLEADING.split(", "))


def plain_name(category: str) -> str:
    """Return what the spellings of one category share, as `TV monitor` and `tv_monitor` do."""
    return " ".join(re.split(r"[\s_-]+", category.casefold())).strip()


def category_of(name: str, section: str, height: float, elevation: float) -> str | None:
    """Go by the longest known ending of a piece's name, so that an "Oak chair" is a chair."""
    if section.casefold() in _OUTDOORS:
        return None
    words = name.casefold().split()
    while words and " ".join(words) not in _BY_NAME:
        del words[0]
    category = _BY_NAME.get(" ".join(words))
    if category == "box" and height > _TALLEST_BOX:  # Some cupboards go by that name.
        return None
    if category == "lamp" and elevation > _OVERHEAD:
        return "ceiling_lamp"
    return category
