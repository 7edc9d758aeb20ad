"""What the benchmark of speculation asks a model."""

_NOTICE = (
    "The town library will be closed from Monday to Wednesday while the heating is repaired. Books that are due on "
    "those days may be returned on Thursday without a fine. The reading group will meet in the church hall instead, "
    "at the usual time. If you have ordered a book, we will keep it for you until the end of the month. We are sorry "
    "for the trouble, and thank you for your patience."
)
_LETTER = (
    "Thank you for your letter, which I recieved on Friday. We would be glad to visit you in the spring, when the "
    "roads are better and the children are out of school. My brother has offered to look after the farm while we are "
    "away, so we could stay for a whole week. Please tell me wich dates would suit you, and whether we should bring "
    "anything from the market."
)
_FUNCTION = """\
def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        total += price
        if largest is None or price > largest:
            largest = price
    return {"total": total, "largest": largest, "count": len(orders)}"""
_SETTINGS = """\
{
  "name": "inventory-service",
  "host": "localhost",
  "port": 8080,
  "database": {"engine": "postgres", "user": "inventory", "pool_size": 10},
  "logging": {"level": "info", "file": "/var/log/inventory.log"},
  "features": ["search", "export", "alerts"]
}"""

COPIES = {
    "repeat a notice": f"Repeat the following text exactly.\n\n{_NOTICE}",
    "correct a letter": f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_LETTER}",
    "rename in code": f"Rewrite this function with total renamed to revenue.\n\n```python\n{_FUNCTION}\n```",
    "edit JSON": f"Change the port to 9090 in this JSON, and write the whole JSON again.\n\n```json\n{_SETTINGS}\n```",
}

CHATS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I make a good omelette?",
    "What caused the fall of the Roman Empire?",
    "Explain how a vaccine works.",
    "Give me some advice for my first job interview.",
    "What should I see on a weekend in Lisbon?",
    "Write a poem about autumn.",
    "What is the difference between a process and a thread?",
    "How can I sleep better?",
    "Who was Edgar Degas?",
    "Write an email that asks my landlord to fix the heating.",
    "Why do prices rise over time?",
    "How do bees find their way home?",
    "Is it better to rent or to buy a house?",
    "Explain the rules of chess to a child.",
    "Write a Python function that tests whether a number is prime.",
    "What happens inside a black hole?",
    "How do I train for a marathon?",
    "Suggest a birthday present for my grandmother.",
    "What is the plot of Hamlet?",
    "How does a refrigerator stay cold?",
    "I feel nervous before exams. What can I do?",
    "Why are coral reefs in danger?",
    "Describe a busy market in the morning.",
    "What is the best way to learn Spanish?",
    "How are mountains formed?",
    "Tell me about the history of jazz.",
    "My tomato plants have yellow leaves. Why?",
    "What does a judge do?",
    "Invent a slogan for a bakery, and explain it.",
    "How does the internet deliver a message?",
]
