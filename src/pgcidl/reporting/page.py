"""HTML pages that open offline."""

import base64
import io
from datetime import date
from typing import Any

import jinja2
from PIL import Image

from pgcidl._console import interval_text
from pgcidl._names import counted

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("pgcidl.reporting", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(interval_text=interval_text, count=counted)


def rendered(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(today=date.today(), **values)


def data_url(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def jpeg_url(image: Image.Image) -> str:
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return data_url("jpeg", jpeg.getvalue())
