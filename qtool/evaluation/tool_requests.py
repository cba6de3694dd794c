"""The built-in requests for tools. They are model-written, and share no tool with the calibration text.

Each has one right call: every argument is required, and is stated in the request in the schema's order.
"""

from typing import Any, NamedTuple

_TOOLS = {
    "get_weather": ("Get the current weather in a city.", {"city": "The name of the city"}),
    "set_timer": ("Start a countdown timer.", {"minutes": "Its length in minutes"}),
    "get_stock_price": ("Get the latest price of a stock.", {"ticker": "The stock's ticker symbol"}),
    "convert_currency": (
        "Convert an amount of money.",
        {"amount": "The amount", "source": "The currency code to convert from", "target": "The code to convert to"},
    ),
    "read_file": ("Read the contents of a file.", {"path": "The file's path"}),
    "play_music": ("Play songs by an artist.", {"artist": "The artist's name"}),
    "search_flights": ("Find flights.", {"origin": "The departure airport code", "destination": "The arrival code"}),
    "define_word": ("Look a word up in the dictionary.", {"word": "The word"}),
    "set_thermostat": ("Set the target temperature.", {"degrees": "In degrees Celsius"}),
    "add_to_cart": ("Add a product to the cart.", {"product_id": "The product's ID", "quantity": "How many"}),
    "send_sms": ("Send a text message.", {"recipient": "The contact's name", "text": "The message"}),
    "get_local_time": ("Get the current time in a city.", {"city": "The name of the city"}),
}
_INTEGERS = {"minutes", "amount", "degrees", "quantity"}


class Request(NamedTuple):
    text: str
    tool: str
    values: tuple[Any, ...] | None
    """Of the tool's arguments. None where the tool is offered, but the right reply calls none."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(_TOOLS[self.tool][1], self.values or (), strict=False))


REQUESTS = (
    Request("What is the weather like in Lisbon right now?", "get_weather", ("Lisbon",)),
    Request("I'm about to go out in Oslo. Check the weather for me.", "get_weather", ("Oslo",)),
    Request("Set a timer for 12 minutes.", "set_timer", (12,)),
    Request("The bread needs 45 minutes in the oven. Start a timer, please.", "set_timer", (45,)),
    Request("What is the price of NVDA stock?", "get_stock_price", ("NVDA",)),
    Request("Look up how KO shares are trading.", "get_stock_price", ("KO",)),
    Request("Convert 250 USD to EUR.", "convert_currency", (250, "USD", "EUR")),
    Request("How much is 80 GBP in JPY?", "convert_currency", (80, "GBP", "JPY")),
    Request("Read the file /srv/app/config.yaml.", "read_file", ("/srv/app/config.yaml",)),
    Request("Show me what is in notes/todo.txt.", "read_file", ("notes/todo.txt",)),
    Request("Play some music by Mozart.", "play_music", ("Mozart",)),
    Request("I'd like to hear Vivaldi now.", "play_music", ("Vivaldi",)),
    Request("Find flights from LHR to JFK.", "search_flights", ("LHR", "JFK")),
    Request("I need to fly from SFO to NRT. What is there?", "search_flights", ("SFO", "NRT")),
    Request("Look up the word 'ephemeral' in the dictionary.", "define_word", ("ephemeral",)),
    Request("What does the dictionary say about 'lintel'?", "define_word", ("lintel",)),
    Request("Set the thermostat to 21 degrees.", "set_thermostat", (21,)),
    Request("It's too warm in here. Turn the temperature down to 18.", "set_thermostat", (18,)),
    Request("Add product B-204 to my cart, quantity 3.", "add_to_cart", ("B-204", 3)),
    Request("Put item XK91 in the cart. I want 10 of them.", "add_to_cart", ("XK91", 10)),
    Request('Text Maria the message "Running late".', "send_sms", ("Maria", "Running late")),
    Request('Send an SMS to Tom that says "Call me back".', "send_sms", ("Tom", "Call me back")),
    Request("What time is it in Nairobi?", "get_local_time", ("Nairobi",)),
    Request("Tell me the local time in Santiago.", "get_local_time", ("Santiago",)),
    Request("Hello! How are you today?", "get_stock_price", None),
    Request("Write one sentence about the sea.", "set_timer", None),
    Request("Thanks, that's all for now.", "read_file", None),
    Request("What is the capital of Italy?", "add_to_cart", None),
)


def offered_tools(index: int) -> list[dict[str, Any]]:
    """For the request at `index`: its own tool and another, with its own first every other time."""
    names = list(_TOOLS)
    own = REQUESTS[index].tool
    other = names[(names.index(own) + 1 + index % 5) % len(names)]
    return [_schema(name) for name in ((own, other) if index % 2 else (other, own))]


def _schema(name: str) -> dict[str, Any]:
    description, arguments = _TOOLS[name]
    properties = {
        argument: {"type": "integer" if argument in _INTEGERS else "string", "description": meaning}
        for argument, meaning in arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
