// Runs a two-turn tool loop through the default provider of Vercel's AI SDK, against a server of your own.
// Needs `npm install ai @ai-sdk/openai zod`. usage: node clients.mjs [URL]

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const baseURL = `${process.argv[2] ?? "http://127.0.0.1:8000"}/v1`;
const models = await (await fetch(`${baseURL}/models`)).json();
const model = createOpenAI({ baseURL, apiKey: "made-up" })(models.data[0].id);
const called = [];
const tools = {
  get_temperature: tool({
    description: "Get the temperature in a city.",
    inputSchema: z.object({ city: z.string() }),
    strict: true,
    execute: async ({ city }) => {
      called.push(city);
      return `It is 17 degrees in ${city}. Now tell the user so, in plain words.`;
    },
  }),
};
const messages = [{ role: "user", content: "What is the temperature in Oslo? Call get_temperature." }];
const first = await generateText({ model, tools, messages, stopWhen: stepCountIs(2) });
// The SDK sends the earlier answer as a reference to a stored item.
messages.push(...first.response.messages, { role: "user", content: "Thank you." });
const second = await generateText({ model, tools, messages, maxOutputTokens: 20 });
console.log(`AI SDK: called for ${called}, and answered`, [first.text, second.text]);
