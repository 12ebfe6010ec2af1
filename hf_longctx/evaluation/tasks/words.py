"""The words that the tasks draw on. Training must use none of them as a key or a value, nor a number of five digits."""

import random

_NAMES = """Abigail Bernard Cecilia Dominic Eleanor Ferdinand Gertrude Horace Isabel Jasper Leonard Matilda Nicholas
Olivia Percy Rosalind Sebastian Theresa Ursula Vincent Winifred Xavier Yvonne Zachary Agnes Barnaby Clara Desmond Edith
Felix Gwen Harold Irene Julius Kenneth Lydia Marcus Nora Oscar Phoebe Rupert Sylvia Tobias Vera Walter Miriam Hugo
Alfred Bridget Conrad Dorothy Ernest Florence Gilbert Hazel Ingrid Lionel Mabel Norman Penelope"""
_TOWNS = """Lisbon Oslo Dublin Vienna Prague Madrid Naples Geneva Warsaw Athens Cairo Lima Denver Boston Toronto Sydney
Kyoto Mumbai Nairobi Havana Glasgow Munich Seville Venice Helsinki Brussels Ankara Manila Quebec Bristol"""
_ADJECTIVES = """amber brave calm dusty eager faint gentle hollow icy jolly keen lofty mellow narrow pale quiet rusty
shaggy tidy upright velvet wary young zealous ancient bitter clever damp elegant fierce gloomy humble idle jagged kindly
lively modest nimble oily plump quaint ragged silent tender uneven vivid weary bashful crisp drowsy earnest frosty giddy
hasty jaunty knotty lanky misty noble ornate proud restless sleek thorny unruly vacant wooden breezy clumsy dainty
feeble glossy hardy lonely merry nervous polite rapid scarlet timid wicked bold cheerful dizzy fluffy grumpy honest lazy
mighty noisy patient rugged shiny sturdy thirsty"""
_NOUNS = """anchor badger candle engine falcon garden island jacket kettle meadow otter pebble quilt river tower violin
walnut basket camel dolphin feather goblet hammer lantern magnet needle orchid parrot rabbit saddle teapot umbrella
wagon zebra apple barrel carpet dragon eagle fiddle guitar helmet ladder mirror onion pillow ribbon shovel trumpet
whistle almond beaver cactus donkey elbow ferret glacier harbor insect jungle kitten lemon marble napkin oyster pepper
raven salmon tiger turtle valley willow acorn blanket cherry dagger emerald flute ginger heron ivory kayak lizard mitten
nutmeg olive penguin radish sparrow tulip vessel weasel apron bucket compass drum envelope fountain grape hedge igloo
jewel lobster melon noodle owl pumpkin rocket spoon tomato unicorn volcano wallet banjo cabin daisy fossil giraffe honey
leopard muffin peach robin sandal thimble turnip walrus"""

NAMES, TOWNS, ADJECTIVES, NOUNS = (text.split() for text in (_NAMES, _TOWNS, _ADJECTIVES, _NOUNS))
TRADES = ["baker", "dentist", "lawyer", "pilot", "plumber", "nurse", "farmer", "tailor", "butcher", "librarian"]
INSTRUMENTS = ["oboe", "piano", "viola", "cello", "harp", "clarinet", "accordion", "trombone", "saxophone", "organ"]
LANGUAGES = ["French", "German", "Spanish", "Italian", "Dutch", "Polish", "Greek", "Swedish", "Turkish", "Korean"]
COLOURS = ["purple", "orange", "yellow", "pink", "green", "brown", "grey", "crimson"]
ANIMALS = ["goats", "geese", "camels", "llamas", "ducks", "ponies", "turkeys", "rabbits"]
FRUITS = ["plums", "figs", "pears", "mangoes", "apricots", "cherries", "lemons", "peaches"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
YEARS = [str(year) for year in range(1601, 1900)]
NUMBERS = range(10_000, 100_000)
_POOLS = NAMES, TOWNS, ADJECTIVES, NOUNS, TRADES, INSTRUMENTS, LANGUAGES, COLOURS, ANIMALS, FRUITS, DAYS
RESERVED = frozenset(word.lower() for pool in _POOLS for word in pool)


def numbers(rng: random.Random, count: int) -> list[str]:
    return [str(number) for number in rng.sample(NUMBERS, count)]
