#include "text/prompts.h"

#include "base/sizes.h"
#include "text/conversation.h"
#include "text/stops.h"

#include <stdlib.h>

/* Kinds and languages take turns, so that any first few are varied. A change here changes calibration text, and with it
 * the digest of an unfinished job. */
static const char *const PROMPTS[] = {
    "Explain why the sky is blue to a curious ten-year-old.",
    "Write a Python function that merges two sorted lists, with a docstring and two tests.",
    "Quelles sont les principales causes de la Révolution française ?",
    "A train leaves at 9:40 and covers 210 km at 84 km/h. When does it arrive? Show your steps.",
    "Write the opening of a story about a lighthouse keeper who receives a letter from herself.",
    "请介绍一下中国古代的四大发明，以及它们对世界的影响。",
    "Give me a packing list for three days of hiking in rainy weather.",
    "What is the difference between a process and a thread?",
    "Erkläre mir bitte, wie eine Wärmepumpe funktioniert.",
    "Write an encyclopedia article on the Ottoman Empire.",
    "Write an SQL query that finds each customer's largest order in the tables customers and orders.",
    "¿Cómo se prepara una tortilla de patatas? Dame la receta paso a paso.",
    "Draft a polite email asking my landlord to repair the heating.",
    "How do vaccines train the immune system?",
    "日本の四季それぞれの特徴を教えてください。",
    "Solve 3x^2 - 12x + 9 = 0 and check the answer.",
    "This JavaScript prints 3 three times. Why, and how do I fix it?\n\nfor (var i = 0; i < 3; i++) setTimeout(() => "
    "console.log(i));",
    "Compare the ideas of Plato and Aristotle about knowledge.",
    "Расскажи, как устроена Солнечная система.",
    "I can't sleep before exams. What could help?",
    "Write a short newspaper report on a flood in a small river town.",
    "Implement a stack of integers in C, with push, pop and error handling.",
    "Quais são as vantagens e desvantagens de morar em uma cidade grande?",
    "What causes inflation, and what can a central bank do about it?",
    "Return a JSON object that describes a fictional book: title, author, year, genres and three characters.",
    "ما هي فوائد القراءة اليومية؟",
    "Write a poem about the first snow.",
    "Prove that the square root of 2 is irrational.",
    "Descrivi un fine settimana ideale a Firenze.",
    "Write a Bash script that renames every .txt file in a folder to .md.",
    "Summarise the plot of Hamlet.",
    "भारत में मानसून क्यों आता है? सरल भाषा में समझाइए।",
    "Who was Marie Curie, and what did she discover?",
    "Make a table that compares Mars, Venus and Earth.",
    "Explain ownership and borrowing in Rust, with an example.",
    "건강한 아침 식사 메뉴를 몇 가지 추천해 주세요.",
    "Argue for and against a four-day working week.",
    "Two dice are thrown. What is the probability that their sum is at least 9?",
    "Translate into French and into German: The museum is closed on Mondays, but the garden stays open.",
    "How does a bill become law in a parliamentary democracy?",
    "Write an HTML page with CSS for a simple login form.",
    "İstanbul'un tarihi hakkında kısa bir yazı yazar mısın?",
    "Describe how plate tectonics builds mountains.",
    "You are a medieval innkeeper. Greet a tired traveller and tell them the local gossip.",
    "用 Python 写一个快速排序，并解释它的时间复杂度。",
    "What should I check before signing a contract to rent a flat?",
    "Jakie są najważniejsze zabytki Krakowa?",
    "Write the abstract of a scientific paper on soil bacteria and crop yields.",
    "Correct the grammar and explain each change: Me and him has went to the libary yesterday.",
    "Write a Go HTTP server with one handler that returns the time as JSON.",
    "Hãy giới thiệu về ẩm thực Việt Nam.",
    "Explain the offside rule in football.",
    "Find the derivative of x^2 ln(x), and then its integral.",
    "Write a review of an imaginary jazz album.",
    "Jelaskan apa itu perubahan iklim dan dampaknya bagi petani.",
    "How does a neural network learn?",
    "Write a Java class for a bank account, with deposits, withdrawals and a unit test.",
    "Plan a week of cheap vegetarian dinners for two people.",
    "Wat is het verschil tussen het weer en het klimaat?",
    "Tell the history of the printing press.",
    "Anna is older than Ben, and Cem is younger than Ben but older than Dana. Who is the second oldest? Reason step by "
    "step.",
    "Écris une fonction en TypeScript qui supprime les doublons d'un tableau.",
    "Write a product description for a stainless steel water bottle.",
    "What happens in the body during type 2 diabetes?",
    "Напиши короткую сказку о лисе и еже.",
    "I committed to the wrong Git branch. How do I move the commit?",
    "Describe the life of an octopus.",
    "Escribe un párrafo sobre la importancia del agua.",
    "Write a dialogue between a customer and a mechanic.",
    "What are the main features of Gothic architecture?",
    "Write a regular expression for dates such as 2024-03-15, and explain each part.",
    "Hello! What can you help me with?",
};

static bool add_prompt(bm_prompts *prompts, const bm_chat *chat, const char *words, bm_tokenizer *tokenizer,
                       int64_t memory, bm_error *err) {
    bm_json *question = bm_question(words);
    bm_text text = {0};
    bm_tokens *tokens = BM_PUSH(&prompts->list, err);
    bool ok = tokens && bm_json_check(question, err) &&
              bm_chat_render(chat, &(bm_chat_request){question, true, BM_FIXED_DAY, memory}, &text, err) &&
              bm_tokenizer_encode(tokenizer, bm_text_string(&text), text.length, tokens, err);
    bm_text_free(&text);
    bm_json_free(question);
    return ok;
}

static bool suits(const bm_tokens *tokens, int64_t vocabulary, int64_t longest) {
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->items[i] >= vocabulary)
            return false;
    return tokens->count && (int64_t)tokens->count <= longest;
}

bool bm_prompts_render(bm_prompts *prompts, const bm_store *model, bm_tokenizer *tokenizer, int64_t vocabulary,
                       int64_t longest, int64_t memory, bm_error *err) {
    bm_chat *chat = bm_chat_load(model, err);
    bool ok = chat && bm_add_end_of_turn(chat, tokenizer, &prompts->stops, err);
    for (size_t i = 0; ok && i < BM_COUNT(PROMPTS); i++) {
        ok = add_prompt(prompts, chat, PROMPTS[i], tokenizer, memory, err);
        if (ok && !suits(&prompts->list.items[prompts->list.count - 1], vocabulary, longest))
            free(prompts->list.items[--prompts->list.count].items);
    }
    bm_chat_free(chat);
    return ok;
}

void bm_prompts_free(bm_prompts *prompts) {
    for (size_t i = 0; i < prompts->list.count; i++)
        free(prompts->list.items[i].items);
    free(prompts->list.items);
    free(prompts->stops.items);
    *prompts = (bm_prompts){0};
}
