#include "client/python/native/run_options.h"

#include "client/model/formats/formats.h"
#include "client/python/native/bridge.h"
#include "quantd/recipe.h"
#include "quantd/v1/management.pb.h"

namespace quantd::python {

std::vector<v1::Unit> ParseUnits(const std::string& json) {
  v1::ListUnitsResponse list;
  ParseInto(json, list);
  return {list.units().begin(), list.units().end()};
}

v1::RunOptions ParseOptions(const std::string& json) {
  v1::RunOptions options;
  ParseInto(json, options);
  return options;
}

v1::Recipe RecipeOf(const v1::RunOptions& given) {
  v1::Recipe recipe = Unwrap(given.has_recipe_json() ? ParseRecipe(given.recipe_json())
                                                     : LoadRecipe(given.recipe_name()));
  if (given.has_group_size()) Check(SetGroupSize(recipe, given.group_size()));
  return recipe;
}

std::unique_ptr<ModelSink> SinkOf(const v1::RunOptions& given) {
  SinkOptions options{{.assets = given.assets(),
                       .tied_layers = {given.tied_layers().begin(), given.tied_layers().end()},
                       .architecture = given.architecture()}};
  if (given.has_engine()) options.nnue.engine = given.engine();
  if (given.has_sample()) options.nnue.sample = given.sample();
  if (given.has_description()) options.nnue.description = given.description();
  return Unwrap(
      NewSink(given.output(), Unwrap(ChooseFormat(given.output(), given.format())), options));
}

QuantizeOptions QuantizeOptionsOf(const v1::RunOptions& given) {
  QuantizeOptions options{.dry_run = given.dry_run(),
                          .writer_wait = absl::Seconds(given.writer_wait()),
                          .allow_partial = given.allow_partial(),
                          .ignore = {given.ignore().begin(), given.ignore().end()},
                          .assume_ranges = given.assume_ranges(),
                          .imatrix = given.imatrix()};
  if (given.has_units_json()) options.units = ParseUnits(given.units_json());
  if (given.has_min_sqnr()) options.min_sqnr = given.min_sqnr();
  if (given.has_concurrency()) options.concurrency = given.concurrency();
  if (given.has_target_bits()) options.target_bits = given.target_bits();
  return options;
}

client::Job PreparedJob(const Model& model, const std::string& options) {
  const v1::RunOptions given = ParseOptions(options);
  const QuantizeOptions asked = QuantizeOptionsOf(given);
  const auto units = asked.units.value_or(std::vector<v1::Unit>());
  return Unwrap(client::Prepare({model, RecipeOf(given), units}, *SinkOf(given), asked));
}

}  // namespace quantd::python
