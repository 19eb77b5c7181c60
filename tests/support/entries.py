"""For the sources that tests make up."""

from pydantic import BaseModel


class NoSettings(BaseModel):
    args: tuple = ()
