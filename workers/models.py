from pydantic import BaseModel, Field, SecretStr


class Order(BaseModel):
    order_id: str
    items: list[str] = Field(min_length=1)
    cents: int = Field(gt=0)
    card: SecretStr
    address: str
    email: str
