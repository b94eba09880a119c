"""The content of small outline files."""


def square(low, high):
    return [[low, low], [high, low], [high, high], [low, high]]


def feature(rings, classification="Tumor", kind="Polygon"):
    geometry = {"type": kind, "coordinates": rings}
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"classification": classification},
    }


def asap(*annotations):
    body = ""
    for group, points in annotations:
        corners = [f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(points)]
        body += f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        body += "".join(corners[1::2] + corners[::2]) + "</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def imagescope(*regions):
    body = "".join(
        f"<Region {attributes}><Vertices>"
        + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        + "</Vertices></Region>"
        for attributes, points in regions
    )
    layer = f'<Annotation Name="tumour"><Regions>{body}</Regions></Annotation>'
    return f"<Annotations>{layer}</Annotations>"


HOLED = [square(0, 10), square(2, 5)]
